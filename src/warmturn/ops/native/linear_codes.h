/* Unpacks a block of integer codes to bytes.
 *
 * A block is multiplied in eight steps. A step takes a pair of vectors, one for each half of the
 * panel, and each lane has the bytes of four consecutive inputs. 8-bit codes are stored just so.
 * Narrower ones are stored as planes of 4, 2 or 1 bits, in which a byte holds its part of the codes
 * of 2, 4 or 8 consecutive steps, the earliest in the lowest bits. Codes of 3, 5 and 6 bits have two
 * planes, and the one with their low bits comes first. */
#pragma once

#include "linear_panel.h"

#define STEPS (BLOCK / 4)

INLINE int bits_of(int encoding) {
    if (encoding == TABLE || encoding == WIDE_TABLE) return 4;
    return encoding == INT8 ? 8 : 2 + encoding - INT2;
}

/* Whether the unpacked bytes may be further than 32 from `Part.zero`. See `dot_bytes`. */
INLINE int is_wide(int64_t encoding) { return encoding == INT8 || encoding == WIDE_TABLE; }

INLINE int block_bytes(int bits) { return PANEL * BLOCK * bits / 8; }

/* Returns a step's bits from a plane of `width` bits, moved to start at bit `to` of each byte. */
INLINE Words from_plane(const char *plane, int step, int half, const int width, const int to) {
    const int steps_in_byte = 8 / width, from = step % steps_in_byte * width;
    const Words stored = load_words(plane + (2 * (step / steps_in_byte) + half) * VECTOR);
    const uint32_t mask = 0x01010101u * (((1u << width) - 1) << to);
    return (from >= to ? stored >> (from - to) : stored << (to - from)) & mask;
}

/* Returns the bytes of one step for one half of the panel. `levels` is from `load_table`. */
INLINE Words unpack(const char *block, int step, int half, Words levels, const int encoding) {
    const int bits = bits_of(encoding), low = bits == 8 ? 8 : bits >= 4 ? 4 : 2;
    Words codes = from_plane(block, step, half, low, 0);
    if (bits > low) codes |= from_plane(block + block_bytes(low), step, half, bits - low, low);
    return encoding == TABLE || encoding == WIDE_TABLE ? look_up(levels, codes) : codes;
}

/* Has the compiler build a separate copy of a function for each encoding. */
#define CASE_ENCODING(encoding, function, ...) \
    case encoding: function(__VA_ARGS__, encoding); break;
#define FOR_ENCODING(encoding, ...) \
    switch (encoding) { \
        CASE_ENCODING(INT2, __VA_ARGS__) CASE_ENCODING(INT3, __VA_ARGS__) \
        CASE_ENCODING(INT4, __VA_ARGS__) CASE_ENCODING(INT5, __VA_ARGS__) \
        CASE_ENCODING(INT6, __VA_ARGS__) CASE_ENCODING(INT8, __VA_ARGS__) \
        CASE_ENCODING(TABLE, __VA_ARGS__) CASE_ENCODING(WIDE_TABLE, __VA_ARGS__) \
    }
