"""API keys, and the tenants that they stand for. No message here repeats a key."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from starlette.exceptions import HTTPException

from warmturn.errors import ConfigError

_NAMED = re.compile(r"([\w.@-]{1,64})\s*=\s*([^=\s].*)")
_KEY = re.compile(r"(?:(?![\"',])[!-~])+")
# A key without a tenant may hold `=` only as base64's padding, so that `alice=` is no key.
_PADDED = re.compile(r"(?:[\w+/-]{4}){4,}(?:[\w+/-]{2}==|[\w+/-]{3}=)")
_LARGEST_FILE = 2**20


class Access:
    """`keys` maps each key to its tenant. With none, everyone is the tenant ""."""

    def __init__(self, keys: Mapping[str, str] | None = None, metrics_key: str | None = None):
        self._tenants = [(_digest(key), tenant) for key, tenant in (keys or {}).items()]
        self._metrics = None if metrics_key is None else _digest(metrics_key)
        if metrics_key is not None:
            _check_key(metrics_key, "--metrics-key")

    @property
    def keyed(self) -> bool:
        return bool(self._tenants)

    @property
    def shared(self) -> bool:
        """Whether there are several tenants."""
        return len({tenant for _, tenant in self._tenants}) > 1

    def tenant(self, headers: Mapping[str, str]) -> str:
        """Whose request this is. Raises a 401 if keys are set and it has none of them."""
        if not self._tenants:
            return ""
        offered = _offered(headers)
        found = [
            tenant
            for given in offered
            for known, tenant in self._tenants
            if hmac.compare_digest(given, known)
        ]
        if not found:
            raise _unauthorized(bool(offered))
        return found[0]

    def check_operator(self, headers: Mapping[str, str]) -> None:
        """Whole-server figures would tell a tenant what the others send, so they have a key."""
        if self._metrics is not None:
            offered = _offered(headers)
            if not any(hmac.compare_digest(given, self._metrics) for given in offered):
                raise _unauthorized(bool(offered))
            return
        self.tenant(headers)
        if self.shared:
            raise HTTPException(403, "with several tenants, /metrics needs the --metrics-key")


def read_keys(flags: Iterable[str], file: Path | None = None) -> dict[str, str]:
    """Map keys to tenants, from `[TENANT=]KEY` entries and a file with one on each line."""
    entries = [(f"--api-key number {number}", text) for number, text in enumerate(flags, 1)]
    keys: dict[str, str] = {}
    for where, text in entries + (_lines(file) if file else []):
        key, tenant = _parse(text.strip(), where)
        if keys.setdefault(key, tenant) != tenant:
            raise ConfigError(f"{where}: this key already belongs to another tenant")
    return keys


def _parse(text: str, where: str) -> tuple[str, str]:
    named = _NAMED.fullmatch(text)
    key = named[2] if named else text
    if len(key) > 2 and key[0] == key[-1] and key[0] in "\"'":
        key = key[1:-1]
    _check_key(key, where)
    if named:
        return key, named[1]
    if "=" in key and not _PADDED.fullmatch(key):
        raise ConfigError(f"{where}: write TENANT=KEY, naming the tenant in letters and digits")
    # The name is logged, and must be the same after a restart for the disk cache to hit.
    return key, "key-" + hashlib.pbkdf2_hmac("sha256", key.encode(), b"tenant", 10_000).hex()[:12]


def _check_key(key: str, where: str) -> None:
    if not _KEY.fullmatch(key):
        raise ConfigError(
            f"{where}: a key is one or more ASCII characters, without spaces, commas or quotes"
        )


def _lines(path: Path) -> list[tuple[str, str]]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _LARGEST_FILE:
        raise ConfigError(f"{path} is larger than the limit of 1 MiB for a file of keys")
    utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")
    text = data.decode("utf-16" if utf16 else "utf-8-sig", "replace")
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in text.splitlines())
    entries = [(f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line]
    if not entries:
        raise ConfigError(f"{path} holds no keys")
    return entries


def _offered(headers: Mapping[str, str]) -> list[bytes]:
    """Claude Code may send both headers, with a placeholder in one."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [_digest(key.strip()) for key in keys if key.strip()]


def _digest(key: str) -> bytes:
    """Comparing digests takes the same time for keys of any length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _unauthorized(offered: bool) -> HTTPException:
    missing = "an API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
    reason = "the API key is not valid" if offered else missing
    return HTTPException(401, reason, {"WWW-Authenticate": "Bearer"})
