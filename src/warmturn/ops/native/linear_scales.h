/* Reads the scales at the start of a chunk of quantised weights. */
#pragma once

#include "linear_panel.h"

#define MOST_GROUPS (CHUNK / 16)

/* For each group of a chunk and each output: a weight is `(byte - Part.zero) * scale + offset`. */
typedef struct {
    Floats scales[MOST_GROUPS][2], offsets[MOST_GROUPS][2];
} Scales;

INLINE int scale_bytes(int type) { return type == F32 ? 4 : type == BF16 || type == F16 ? 2 : 1; }

INLINE Floats load_scales(const char *at, const int type) {
    if (type == F32) return *(const Floats *)at;
    if (type == BF16) return load_bf16(at);
    if (type == F16) return load_f16(at);
    if (type == FLOAT8) return load_float8(at) * FLOAT8_FACTOR;
    return load_int8(at);
}

INLINE const char *read_scales_of(const Part *part, const char *at, int64_t groups, Scales *to,
                                  const int type) {
    const int64_t size = LANES * scale_bytes(type), offsets = part->offsets;
    /* The inner loops centre the codes, which keeps their sums small. The offsets make up for that. */
    const Floats middle = (Floats){0} + (float)(1 << (part->bits - 1));
    Floats super_scales[2] = {{0}}, super_offsets[2] = {{0}};
    if (type == TWO_LEVEL) {
        EACH_HALF super_scales[half] = load_f16(at + half * 2 * LANES);
        at += 2 * PANEL;
        if (offsets == MINIMUMS) {
            EACH_HALF super_offsets[half] = load_f16(at + half * 2 * LANES);
            at += 2 * PANEL;
        }
    }
    const char *offsets_at = at + 2 * groups * size;
    for (int64_t group = 0; group < groups; group++) {
        EACH_HALF {
            Floats scale = load_scales(at, type);
            at += size;
            if (type == TWO_LEVEL) scale *= super_scales[half];
            to->scales[group][half] = scale;
            if (offsets == MINIMUMS) {
                Floats minimum = load_scales(offsets_at, type);
                offsets_at += size;
                if (type == TWO_LEVEL) minimum *= super_offsets[half];
                to->offsets[group][half] = add_product(minimum, middle, scale);
            } else if (offsets == ZERO_POINTS) {
                to->offsets[group][half] = (middle - load_uint8(offsets_at)) * scale;
                offsets_at += LANES;
            }
        }
    }
    return offsets_at;
}

/* Reads the scales of a chunk that has this many blocks, and returns the address of its codes. */
static const char *read_scales(const Part *part, const char *at, int64_t blocks, Scales *to) {
    const int64_t groups = (blocks * BLOCK + part->group - 1) >> __builtin_ctzll(part->group);
    switch (part->scale_type) {
        case F32: return read_scales_of(part, at, groups, to, F32);
        case BF16: return read_scales_of(part, at, groups, to, BF16);
        case F16: return read_scales_of(part, at, groups, to, F16);
        case FLOAT8: return read_scales_of(part, at, groups, to, FLOAT8);
        default: return read_scales_of(part, at, groups, to, TWO_LEVEL);
    }
}
