/* Reads the scales at the start of a chunk of quantised weights. */
#pragma once

#include "linear_panel.h"

#define MOST_GROUPS (CHUNK / 16)

/* The fields of a `Part` that choose among instructions. Where they are constants, the compiler
 * builds a loop for just that format. */
typedef struct {
    int encoding, scale_type, offsets, group;
} Format;

/* For each output of one group: a weight is `(byte - Part.zero) * scale + offset`. */
typedef struct {
    Floats scale[2], offset[2];
} GroupScales;

/* The places of a chunk's fields, and its super scales. */
typedef struct {
    const char *scales, *offsets, *codes;
    Floats super_scale[2], super_offset[2];
} ChunkStart;

INLINE Format format_of(const Part *part) {
    return (Format){part->encoding, part->scale_type, part->offsets, part->group};
}

INLINE int bits_of(int encoding) {
    if (encoding == TABLE || encoding == WIDE_TABLE) return 4;
    return encoding == INT8 || encoding == FLOAT8 ? 8 : 2 + encoding - INT2;
}

/* Returns the number, within its chunk, of the group that has this input. */
INLINE int64_t group_of(Format f, uint64_t input) { return input >> __builtin_ctz(f.group); }

INLINE int scale_bytes(int type) { return type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1; }

/* Returns the entries of one group for one half of the panel, from the start of a field. */
INLINE Floats load_scales(const char *field, int64_t group, int half, int type) {
    const char *at = field + (group * PANEL + half * LANES) * scale_bytes(type);
    if (type == F32) return *(const Floats *)at;
    if (type == BF16) return load_bf16(at);
    if (type == F16) return load_f16(at);
    if (type == FLOAT8) return load_float8(at) * FLOAT8_FACTOR;
    return load_int8(at);
}

INLINE ChunkStart open_chunk(Format f, const char *at, int64_t blocks) {
    ChunkStart chunk = {0};
    if (f.scale_type == TWO_LEVEL) {
        EACH_HALF chunk.super_scale[half] = load_scales(at, 0, half, F16);
        at += PANEL * scale_bytes(F16);
    }
    if (f.scale_type == TWO_LEVEL && f.offsets == MINIMUMS) {
        EACH_HALF chunk.super_offset[half] = load_scales(at, 0, half, F16);
        at += PANEL * scale_bytes(F16);
    }
    const int64_t entries = (group_of(f, blocks * BLOCK - 1) + 1) * PANEL;
    const int offset_bytes = f.offsets == MINIMUMS ? scale_bytes(f.scale_type) : f.offsets == ZERO_POINTS;
    chunk.scales = at;
    chunk.offsets = chunk.scales + entries * scale_bytes(f.scale_type);
    chunk.codes = chunk.offsets + entries * offset_bytes;
    return chunk;
}

/* Codes with offsets start from 0, but those of more than four bits are centred like any others, to
 * keep their sums small. The offsets make up for that. `_zero_of` in linear.py has the same rule. */
INLINE float centre_of(Format f) {
    return bits_of(f.encoding) > 4 ? 1 << (bits_of(f.encoding) - 1) : 0;
}

INLINE GroupScales read_group(Format f, const ChunkStart *chunk, int64_t group) {
    const Floats centre = (Floats){0} + centre_of(f);
    GroupScales g = {0};
    EACH_HALF {
        g.scale[half] = load_scales(chunk->scales, group, half, f.scale_type);
        if (f.scale_type == TWO_LEVEL) g.scale[half] *= chunk->super_scale[half];
        if (f.offsets == MINIMUMS) {
            g.offset[half] = load_scales(chunk->offsets, group, half, f.scale_type);
            if (f.scale_type == TWO_LEVEL) g.offset[half] *= chunk->super_offset[half];
            /* These products are exact, so it does not matter which of them the addition joins. */
            if (centre_of(f)) g.offset[half] += centre * g.scale[half];
        } else if (f.offsets == ZERO_POINTS) {
            const Floats zero_point = load_uint8(chunk->offsets + group * PANEL + half * LANES);
            g.offset[half] = (centre - zero_point) * g.scale[half];
        }
    }
    return g;
}

INLINE const char *read_groups(Format f, int scale_type, const char *at, int64_t blocks,
                               GroupScales *to) {
    f.scale_type = scale_type;
    const ChunkStart chunk = open_chunk(f, at, blocks);
    for (int64_t group = 0; group <= group_of(f, blocks * BLOCK - 1); group++)
        to[group] = read_group(f, &chunk, group);
    return chunk.codes;
}

/* Reads the scales of a chunk that has this many blocks, and returns the address of its codes. */
static const char *read_scales(const Part *part, const char *at, int64_t blocks, GroupScales *to) {
    const Format f = format_of(part);
    if (f.scale_type == TWO_LEVEL) return read_groups(f, TWO_LEVEL, at, blocks, to);
    return read_groups(f, f.scale_type, at, blocks, to);
}
