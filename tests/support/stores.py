"""Valkey or Redis, and Mooncake Store, as processes that a test may pause, kill and restart."""

import random
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

PASSWORD = "s3cret-word"


def free_port():
    """Below the range that the system hands out, where Dynamo wants its own ports too."""
    while listening(port := random.SystemRandom().randrange(20_000, 32_000)):
        pass
    return port


def eventually(check, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
    return result


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Store:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.start()

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self.command(), stdout=log, stderr=log, cwd=self.folder)
        eventually(lambda: listening(self.port))

    def kill(self):
        self.process.kill()
        self.process.wait()

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()


class Redis(Store):
    def __init__(self, folder, flags=()):
        import redis

        self.flags = flags
        super().__init__(folder)
        self.url = f"redis://:{PASSWORD}@127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def command(self):
        program = shutil.which("valkey-server") or shutil.which("redis-server")
        flags = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        return [program, *flags, "--requirepass", PASSWORD, *self.flags]

    def clear(self):
        self.client.flushall()

    def get(self, key):
        return self.client.get(key)

    def remove(self, key):
        assert self.client.delete(key)

    def replace(self, key, value):
        self.client.set(key, value)


class Mooncake(Store):
    """The master, and a client in this process that gives the store its memory."""

    def __init__(self, folder):
        from mooncake.store import MooncakeDistributedStore

        super().__init__(folder)
        self.url, self.client = f"mooncake://127.0.0.1:{self.port}", MooncakeDistributedStore()
        master = f"127.0.0.1:{self.port}"
        assert not self.client.setup("127.0.0.1", "P2PHANDSHAKE", 2**28, 2**25, "tcp", "", master)

    def command(self):
        program = Path(sys.executable).with_name("mooncake_master")
        ports = [f"--rpc_port={self.port}", f"--metrics_port={free_port()}"]
        return [program, "--rpc_address=127.0.0.1", "--metrics_host=127.0.0.1", *ports]

    def close(self):
        self.client.close()
        super().close()

    def clear(self):
        self.client.remove_all(True)

    def get(self, key):
        return self.client.get(key)

    def remove(self, key):
        assert not self.client.remove(key, True)

    def replace(self, key, value):
        self.remove(key)
        assert not self.client.put(key, value)
