"""The device's budget when the user gives none.

`free` is measured after the weights and any draft network have been loaded.
"""

_GIB = 2**30
# Left for activations, the tokenizer, requests, and objects on their way to or from a lower tier.
_SHARED_RESERVE = _GIB
_GPU_RESERVE = 3 * _GIB
_LEAST = _GIB // 4


def shared_memory_budget(free: int, whole_context: int, mapped: int = 0) -> int:
    """Return the budget on a CPU or an Apple GPU, whose memory other programs use too.

    A quarter is taken, or up to three quarters if that is what it takes to reach `whole_context`,
    the budget that holds one request of the longest length. `mapped` is the size of the weights
    that are mapped from files, whose memory the system counts as free.
    """
    spare = free - mapped - _SHARED_RESERVE
    budget = max(spare // 4, min(whole_context, spare * 3 // 4))
    # A small machine cannot afford the whole reserve.
    return max(budget, min(_LEAST, free // 2))


def gpu_budget(free: int, total: int) -> int:
    """Return the budget on a GPU with its own memory, which the server has to itself."""
    return max(free // 2, free - max(_GPU_RESERVE, total // 10))
