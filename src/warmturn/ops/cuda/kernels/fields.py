"""The index of each field of an `SpanRow` in its row, as constants that a kernel can read."""

import triton.language as tl

from warmturn.ops.metadata import SpanRow

FIELDS = tl.constexpr(len(SpanRow._fields))
ROW = tl.constexpr(SpanRow._fields.index("row"))
START = tl.constexpr(SpanRow._fields.index("start"))
TOKENS = tl.constexpr(SpanRow._fields.index("tokens"))
SLOT = tl.constexpr(SpanRow._fields.index("slot"))
FULL_KEPT = tl.constexpr(SpanRow._fields.index("full_kept"))
WINDOW_START = tl.constexpr(SpanRow._fields.index("window_start"))
FULL_ROW = tl.constexpr(SpanRow._fields.index("full_row"))
WINDOW_ROW = tl.constexpr(SpanRow._fields.index("window_row"))
FIRST_STOP = tl.constexpr(SpanRow._fields.index("first_stop"))
END_STOP = tl.constexpr(SpanRow._fields.index("end_stop"))
