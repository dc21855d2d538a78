"""The buffers of `use_replayssm`, which spare a decode the writing of each scan's state.

A token changes a head's state S to `decay * S + outer(key, update)`. A buffer keeps those three for
the latest tokens, in order, and the true state is S with them applied. To *flush* a buffer is to
apply them and empty it. The buffers lie in the slot, so a copy of a slot needs no flush.
"""

from warmturn.core.spec import Part, StateClass, StateSpec

# A token that ends at a multiple of this flushes. So the host knows without asking the device, and
# the flushes of a batch's sequences spread over the steps.
PERIOD = 16
ENTRIES = PERIOD - 1
# The number of entries in use is kept once for so many columns of each head's state. Each program
# of a GPU kernel then has counts that no other reads or writes.
COLUMNS_PER_COUNT = 16
PART_NAMES = ("buffered_keys", "buffered_updates", "buffered_decays", "buffered_counts")


def buffer_parts(spec: StateSpec) -> list[Part]:
    """Return the parts of the buffers of all of a model's scans."""
    keys, updates, decays, counts = PART_NAMES
    kind = StateClass.RECURRENT
    parts = []
    for scan in spec.parts:
        if scan.scan_inputs is None:
            continue
        heads, key_dim, value_dim = scan.shape
        key_heads, by_channel = scan.scan_inputs
        decay_dim = key_dim if by_channel else 1
        column_groups = -(-value_dim // COLUMNS_PER_COUNT)
        parts += [
            Part(scan.layer, keys, kind, (key_heads, ENTRIES, key_dim), "float32"),
            Part(scan.layer, updates, kind, (heads, ENTRIES, value_dim), "float32"),
            Part(scan.layer, decays, kind, (heads, ENTRIES, decay_dim), "float32"),
            Part(scan.layer, counts, kind, (heads, column_groups), "int32"),
        ]
    return parts
