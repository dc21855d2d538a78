"""A stand-in for the kernels' `ctypes.CDLL`, whose functions run as Arm code under qemu."""

import ctypes
import os
import resource
import struct
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

# As in driver.c.
CHUNK = 1 << 16
FETCH, STORE, RETURN, UNKNOWN_NAME = range(4)
REGISTERS = 8
WORDS = 24
CALL = struct.Struct(f"64sQQ{WORDS}Q")
MESSAGE = struct.Struct("QQ")

PAGE = 4096
SYSTEM_ROOT = "/usr/aarch64-linux-gnu"
# How far this process's memory may grow before it would reach addresses that qemu itself uses.
CLEARANCE = 32 << 30


class Emulator:
    """Owns the qemu process. Its attributes are the library's functions."""

    def __init__(self, cpu, driver, library):
        self.driver = driver
        self.library = library
        self.calls = 0
        self._command = ["qemu-aarch64", "-cpu", cpu, "-L", SYSTEM_ROOT, driver, library]
        self._memory = os.open("/proc/self/mem", os.O_RDONLY)
        self._lock = threading.Lock()
        self._qemu = None

    def __getattr__(self, name):
        if not name.startswith("wt_") or self.call(name, runs=False) is None:
            raise AttributeError(name)
        function = Function(self, name)
        setattr(self, name, function)
        return function

    def call(self, name, words=(), runs=True):
        """Return the word that the function returns, or None if there is no such function."""
        padding = [0] * (WORDS - len(words))
        with self._lock:
            if not self._qemu:
                self._start()
            self.calls += runs
            try:
                self._send(
                    CALL.pack(name.encode(), torch.get_num_threads(), runs, *words, *padding)
                )
                return self._serve()
            except BaseException:
                self.close()  # the next test gets a new process
                raise

    def close(self):
        if self._qemu:
            with self._qemu:
                self._qemu.kill()
            self._qemu = None

    def _start(self):
        """Start qemu until it lands at addresses, which are random, clear of this process's."""
        for _ in range(20):
            self._qemu = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            resource.prlimit(self._qemu.pid, resource.RLIMIT_CORE, (0, 0))
            self._serve()
            ours, theirs = mapped_addresses("self"), mapped_addresses(self._qemu.pid)
            if np.abs(ours[:, None] - theirs).min() > CLEARANCE:
                return
            self.close()
        raise RuntimeError("the emulator needs address space randomisation")

    def _serve(self):
        """Lend this process's memory until the function returns."""
        lent = {}
        while True:
            kind, value = MESSAGE.unpack(self._receive(MESSAGE.size))
            if kind == FETCH:
                start = value - value % CHUNK
                lent[start] = self._read_chunk(start, value)
                self._send(lent[start])
            elif kind == STORE:
                # Only the changed bytes are written: Python has gone on using the others.
                before = np.frombuffer(lent[value], np.uint8)
                after = np.frombuffer(self._receive(CHUNK), np.uint8)
                changed = np.flatnonzero(after != before)
                chunk = np.frombuffer((ctypes.c_uint8 * CHUNK).from_address(value), np.uint8)
                chunk[changed] = after[changed]
            else:
                return value if kind == RETURN else None

    def _read_chunk(self, start, wanted):
        """Return a chunk, with zeros for the pages that are not mapped."""
        with suppress(OSError, OverflowError):
            if len(whole := os.pread(self._memory, CHUNK, start)) == CHUNK:
                return whole
        pages = []
        for page in range(start, start + CHUNK, PAGE):
            try:
                pages.append(os.pread(self._memory, PAGE, page))
            except (OSError, OverflowError):
                if page <= wanted < page + PAGE:
                    raise RuntimeError(f"the kernel crashed on the address {wanted:#x}") from None
                pages.append(bytes(PAGE))
        return b"".join(pages)

    def _send(self, data):
        self._qemu.stdin.write(data)
        self._qemu.stdin.flush()

    def _receive(self, size):
        data = self._qemu.stdout.read(size)
        if len(data) < size:
            raise RuntimeError(f"qemu ended with {self._qemu.wait()}")
        return data


def mapped_addresses(pid):
    """Return both ends of each mapping of a process that a kernel's argument could point into."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    ranges = [line.split()[0] for line in lines if "[stack]" not in line and "[v" not in line]
    return np.array([int(end, 16) for both in ranges for end in both.split("-")])


class Function:
    """One kernel. Like a ctypes function, it has `argtypes` and `restype`."""

    argtypes = None
    restype = ctypes.c_int

    def __init__(self, emulator, name):
        self._emulator = emulator
        self._name = name

    def __call__(self, *arguments):
        # ctypes checks and converts the arguments, on their way to a function that notes them.
        types = self.argtypes or [ctypes.c_void_p] * len(arguments)
        converted = []
        ctypes.CFUNCTYPE(None, *types)(lambda *values: converted.extend(values))(*arguments)
        result = self._emulator.call(self._name, lay_out(converted))
        return self.restype and self.restype(result).value


def lay_out(arguments):
    """Return the words for the registers and then for the stack, by Arm's calling convention."""
    words = []
    for argument in arguments:
        own = as_words(argument)
        if len(own) == 2 and len(words) == REGISTERS - 1:
            words.append(0)  # a structure is never split between a register and the stack
        words += own
    return words


def as_words(argument):
    if argument is None or isinstance(argument, int):
        return [(argument or 0) % 2**64]
    if isinstance(argument, ctypes._Pointer):
        return [ctypes.cast(argument, ctypes.c_void_p).value or 0]
    if isinstance(argument, ctypes.Structure) and ctypes.sizeof(argument) == 16:
        return list(struct.unpack("QQ", bytes(argument)))
    raise NotImplementedError(f"the emulator cannot pass {argument!r}")
