"""Where each field of an `Entry` lies in its row, as constants that a kernel may read."""

import triton.language as tl

from warmturn.ops.metadata import Entry

FIELDS = tl.constexpr(len(Entry._fields))
ROW, START, TOKENS, SLOT, KEPT, OLDEST, FULL_ROW, WINDOW_ROW, FIRST_STOP, END_STOP = (
    tl.constexpr(place) for place in range(len(Entry._fields))
)
