"""Divides a fixed amount of something, such as bytes of memory, between open requests."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from warmturn.errors import OverloadedError

# Takes that much more from a quota, or raises OverloadedError.
Take = Callable[[int], None]


class Quota:
    """Owns the count of what is free, and of what each tenant holds. Any thread may use it.

    No holder may have more than it leaves free, so there is always room for the next one. A holder
    is a tenant if the server is `multi_tenant`, and otherwise a single request.

    `description` names the limit in error messages, as in "4 open requests".
    """

    def __init__(self, capacity: int, multi_tenant: bool, description: str) -> None:
        self._free = capacity
        self._multi_tenant = multi_tenant
        self._description = description
        self._held_by_tenant: Counter[str] = Counter()
        self._lock = Lock()

    @contextmanager
    def claim(self, tenant: str) -> Iterator[Take]:
        """Yield a function with which one request takes from the quota. Give it all back after."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            with self._lock:
                held = self._held_by_tenant[tenant] if self._multi_tenant else taken
                if held + amount > self._free - amount:
                    raise OverloadedError(self._error_message())
                taken += amount
                self._held_by_tenant[tenant] += amount
                self._free -= amount

        try:
            yield take
        finally:
            with self._lock:
                self._held_by_tenant[tenant] -= taken
                self._free += taken

    def _error_message(self) -> str:
        if self._multi_tenant:
            return f"this tenant has its share of the server's limit of {self._description}"
        return f"the server is at its limit of {self._description}"
