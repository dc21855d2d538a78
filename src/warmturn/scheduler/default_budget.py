"""The device's budget when the user gives none.

`free` is measured after the weights and any draft network have been loaded.
"""

_GIB = 2**30
# Left for activations, the tokenizer, requests, and objects on their way to or from a lower tier.
_SHARED_RESERVE = _GIB
_LEAST = _GIB // 4

# What a GPU needs besides the steps that were profiled.
_STAGING = _GIB // 2  # copies to and from the host tier are gathered in at most this much
_KV_OBJECT = _GIB // 16  # the most full KV in one stored object
_CODEC_OBJECTS = 2 * 5  # the codec works on two objects at once, in five times the size of each
# Real steps have more shapes than the profile, and leave gaps in torch's memory. This part of the
# GPU is kept for that, and also this part of what the profile took.
_GAPS_OF_TOTAL = 0.02
_GAPS_OF_STEPS = 0.25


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


def gpu_budget(free: int, total: int, steps: int, snapshot_bytes: int) -> int:
    """Return the budget on a GPU with its own memory, which the server has to itself.

    `steps` is the most memory that steps took, with their graphs and the libraries' workspaces.
    """
    spare = max(0, free - steps)
    codec = _CODEC_OBJECTS * max(_KV_OBJECT, snapshot_bytes)
    gaps = int(_GAPS_OF_TOTAL * total + _GAPS_OF_STEPS * steps)
    # A full GPU cannot afford the whole reserve. Its objects are smaller, and packing may fail.
    return max(spare // 2, spare - _STAGING - codec - gaps)
