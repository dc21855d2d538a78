"""The index of each field of an `Entry` in its row, as constants that a kernel can read."""

import triton.language as tl

from warmturn.ops.metadata import Entry

FIELDS = tl.constexpr(len(Entry._fields))
ROW = tl.constexpr(Entry._fields.index("row"))
START = tl.constexpr(Entry._fields.index("start"))
TOKENS = tl.constexpr(Entry._fields.index("tokens"))
SLOT = tl.constexpr(Entry._fields.index("slot"))
FULL_KEPT = tl.constexpr(Entry._fields.index("full_kept"))
WINDOW_START = tl.constexpr(Entry._fields.index("window_start"))
FULL_ROW = tl.constexpr(Entry._fields.index("full_row"))
WINDOW_ROW = tl.constexpr(Entry._fields.index("window_row"))
FIRST_STOP = tl.constexpr(Entry._fields.index("first_stop"))
END_STOP = tl.constexpr(Entry._fields.index("end_stop"))
