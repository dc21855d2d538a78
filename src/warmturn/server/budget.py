"""A fixed amount of something, such as bytes, that requests hold for a while."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock

from warmturn.errors import OverloadedError

Take = Callable[[int], None]


class Budget:
    """Nobody may hold more than is left free, so there is room for whoever comes next.

    The rule is for tenants if the budget is `shared` by several, and otherwise for requests.
    Any thread may use this. `what` says what is counted, as in "4 open requests".
    """

    def __init__(self, capacity: int, shared: bool, what: str) -> None:
        self._free = capacity
        self._shared = shared
        self._what = what
        self._held: Counter[str] = Counter()
        self._lock = Lock()

    @contextmanager
    def claim(self, tenant: str) -> Iterator[Take]:
        """Yield a function that takes more or raises OverloadedError. All returns at the end."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            with self._lock:
                held = self._held[tenant] if self._shared else taken
                if held + amount > self._free - amount:
                    raise OverloadedError(self._refusal())
                taken += amount
                self._held[tenant] += amount
                self._free -= amount

        try:
            yield take
        finally:
            with self._lock:
                self._held[tenant] -= taken
                self._free += taken

    def _refusal(self) -> str:
        if self._shared:
            return f"this tenant has its share of the server's limit of {self._what}"
        return f"the server is at its limit of {self._what}"
