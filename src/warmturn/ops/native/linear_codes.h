/* Unpacks a block of integer codes to bytes.
 *
 * A block is multiplied in eight steps. A step takes a pair of vectors, one for each half of the
 * panel, and each lane has the bytes of four consecutive inputs. 8-bit codes are stored just so.
 * Narrower ones are stored as planes of 4, 2 or 1 bits, in which a byte holds its part of the codes
 * of 2, 4 or 8 consecutive steps, the earliest in the lowest bits. Codes of 3 and 5 bits have two
 * planes, and the one with their low bits comes first. For 6 bits, see `six_bits`. */
#pragma once

#include "linear_scales.h"

#define STEPS (BLOCK / 4)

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

/* Three vectors hold four steps of 6-bit codes. The first three steps are their bytes' low bits, and
 * the fourth is in the high bits. The shifts that gather those also bring in bits of the other steps.
 * The packer has cancelled these in advance, which saves masking each vector. */
INLINE Words six_bits(const char *block, int step, int half) {
    const char *three = block + (step / 4 * 6 + half) * VECTOR;
    if (step % 4 < 3) return load_words(three + step % 4 * 2 * VECTOR) & 0x3f3f3f3fu;
    const Words gathered = load_words(three) >> 2 ^ load_words(three + 2 * VECTOR) >> 4 ^
                           load_words(three + 4 * VECTOR) >> 6;
    return gathered & 0x3f3f3f3fu;
}

/* Returns the bytes of one step for one half of the panel. `levels` is from `load_table`. */
INLINE Words unpack(const char *block, int step, int half, Words levels, const int encoding) {
    if (encoding == INT6) return six_bits(block, step, half);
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
