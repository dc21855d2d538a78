"""With this folder on PYTHONPATH, warmturn's code finds none of what only Linux has.

Libraries still do, since their builds for Linux need it.
"""

import builtins
import errno
import re
import sys
import types

LINUX_ONLY = {
    "errno": r"EREMOTEIO|EUCLEAN|ENOMEDIUM|EBADFD",
    "fcntl": r"F_.ETPIPE_SZ|F_.*SEAL.*|FICLONE.*",
    "mmap": r"MADV_(?!(NORMAL|RANDOM|SEQUENTIAL|WILLNEED|DONTNEED|FREE)$).*|MAP_(POPULATE|STACK)",
    "os": r"O_(DIRECT|TMPFILE|NOATIME|PATH|LARGEFILE|RSYNC)|posix_f.*|POSIX_FADV_.*|RWF_.*|"
    r"fdatasync|sched_(?!yield).*|memfd_create|eventfd.*|pidfd_open|pipe2|splice|"
    r"copy_file_range|.*xattr|getrandom|waitid|unshare|[gs]etres.id",
    "psutil": r"RLIM.*|PROCFS_PATH|IOPRIO_.*",
    "resource": r"prlimit|RUSAGE_THREAD|RLIMIT_(MSGQUEUE|NICE|RT.*|SIGPENDING)",
    "select": r"epoll|EPOLL.*|POLLRDHUP",
    "selectors": r"EpollSelector",
    "signal": r"SIG(RT.*|PWR|POLL|CLD|STKFLT)|sigtimedwait|sigwaitinfo|pidfd_send_signal",
    "socket": r"TCP_(CORK|QUICKACK|KEEPIDLE|USER_TIMEOUT|DEFER_ACCEPT|INFO)|MSG_MORE|"
    r"SO_(PEERCRED|PASSCRED|PRIORITY)|SOCK_(CLOEXEC|NONBLOCK)|AF_NETLINK",
    "sys": r"$",
    "time": r"CLOCK_(BOOTTIME|TAI)|pthread_getcpuclockid",
}
LINUX_ONLY_SYMBOLS = {"prctl", "malloc_trim", "mallopt", "fallocate", "sched_getaffinity"}


class Without(types.ModuleType):
    """A module, less its names that only Linux has."""

    def __getattr__(self, name):
        if re.fullmatch(LINUX_ONLY[self.__name__], name):
            raise AttributeError(f"{self.__name__}.{name} is only on Linux")
        if (self.__name__, name) == ("sys", "platform"):
            return "darwin"
        return getattr(sys.modules[self.__name__], name)

    def __setattr__(self, name, value):
        setattr(sys.modules[self.__name__], name, value)


def is_warmturn(variables):
    return ((variables or {}).get("__package__") or "").startswith("warmturn")


def import_without_linux(name, globals=None, locals=None, fromlist=(), level=0):
    module = real_import(name, globals, locals, fromlist, level)
    return Without(name) if name in LINUX_ONLY and is_warmturn(globals) else module


def asked_by_warmturn():
    """Whether the nearest caller outside the standard library is warmturn."""
    frame = sys._getframe(2)
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return frame is not None and is_warmturn(frame.f_globals)


def audit(event, arguments):
    if event in ("open", "os.scandir", "os.listdir"):
        if str(arguments[0]).startswith(("/proc", "/sys", "/dev/shm")) and asked_by_warmturn():
            raise FileNotFoundError(errno.ENOENT, "only Linux has this", arguments[0])
    elif event == "ctypes.dlsym" and arguments[1] in LINUX_ONLY_SYMBOLS and asked_by_warmturn():
        raise AttributeError(f"{arguments[1]} is only on Linux")


real_import = builtins.__import__
builtins.__import__ = import_without_linux
sys.addaudithook(audit)
