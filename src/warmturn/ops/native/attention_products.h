/* Attention's two matrix products: queries by keys, and weights by values.
 *
 * Each element of a product is one chain of multiply-adds, in the order of the head's dimension or of
 * the keys. A vector's lanes hold different elements, so how many rows or columns are computed
 * together changes no result.
 *
 * The right side of a product is a panel: a pair of vectors for each step of the chain. Its words are
 * float32. If the product is `paired`, each word of both sides holds two steps instead: as bfloat16,
 * or as int16 for int8 KV (see narrow.h). */
#pragma once

#include "narrow.h"
#include "prefetch.h"
#include "vector.h"

/* The most rows whose sums stay in registers. */
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 8
#else
#define TILE_ROWS 6
#endif

/* Consecutive keys or values, where they lie in their pages. */
typedef struct {
    const char *const *entries; /* an address for each position */
    int64_t offset;             /* the bytes from there to the first element that is wanted */
    int64_t dtype;
} Stored;

INLINE int is_paired_bf16(int64_t dtype) { return DOT_BF16 && dtype == DTYPE_BF16; }
INLINE int is_paired(int64_t dtype) { return is_paired_bf16(dtype) || is_integer(dtype); }
INLINE int64_t element_bytes(int64_t dtype) { return dtype == DTYPE_F32 ? 4 : is_narrow(dtype) ? 1 : 2; }
/* Whether a product with few rows reads values of this type without a panel. */
INLINE int reads_directly(int64_t dtype) { return dtype == DTYPE_BF16 || is_narrow(dtype); }

/* Interleaves the low halves of two vectors, and their high halves. On AVX2 it does so within each
 * 128 bits, which is faster. */
INLINE void interleave(Words a, Words b, Words *low, Words *high) {
#if LANES == 16
    const Words order = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    *low = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)order, (__m512i)b);
    *high = (Words)_mm512_permutex2var_epi32((__m512i)a, (__m512i)(order + 8), (__m512i)b);
#elif LANES == 8
    *low = (Words)_mm256_unpacklo_epi32((__m256i)a, (__m256i)b);
    *high = (Words)_mm256_unpackhi_epi32((__m256i)a, (__m256i)b);
#else
    *low = (Words){a[0], b[0], a[1], b[1]};
    *high = (Words){a[2], b[2], a[3], b[3]};
#endif
}

/* Transposes a square of words. */
INLINE void transpose(Words rows[LANES]) {
    const int size = LANES == 8 ? 4 : LANES;
    Words next[LANES];
    UNROLLED for (int round = 0; round < (size == 4 ? 2 : 4); round++) {
        UNROLLED for (int i = 0; i < LANES; i += 2) {
            const int from = i / size * size + i % size / 2;
            interleave(rows[from], rows[from + size / 2], &next[i], &next[i + 1]);
        }
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = next[i];
    }
#if LANES == 8 /* Each quarter is now transposed. Two of them still have to change places. */
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[i] = (Words)_mm256_permute2x128_si256((__m256i)next[i], (__m256i)next[i + 4], 0x20);
        rows[i + 4] = (Words)_mm256_permute2x128_si256((__m256i)next[i], (__m256i)next[i + 4], 0x31);
    }
#endif
}

/* Copies `bytes` from each of `count` entries to a row of `copies`, pads the row with zeros, and
 * returns where the copies are. This lets whole vectors be read at the end of a head. */
OUTLINE Stored padded(Stored s, int64_t count, int64_t bytes, Words copies[][2], const char **entries) {
    for (int64_t i = 0; i < count; i++) {
        copies[i][0] = copies[i][1] = (Words){0};
        entries[i] = memcpy(copies[i], s.entries[i] + s.offset, bytes);
    }
    return (Stored){entries, 0, s.dtype};
}

/* Transposes `squares` vectors of each of LANES keys into one half of a panel. */
OUTLINE void transpose_floats(Stored keys, int64_t squares, Words *panel) {
    for (; squares > 0; squares--) {
        Words rows[LANES];
        if (keys.dtype == DTYPE_F16) {
            UNROLLED for (int i = 0; i < LANES; i++)
                rows[i] = (Words)load_f16(keys.entries[i] + keys.offset);
            keys.offset += sizeof(Halves);
        } else {
            UNROLLED for (int i = 0; i < LANES; i++)
                rows[i] = load_words(keys.entries[i] + keys.offset);
            keys.offset += sizeof(Words);
        }
        transpose(rows);
        if (keys.dtype == DTYPE_BF16 && !DOT_BF16) {
            UNROLLED for (int i = 0; i < LANES; i++, panel += 4) {
                panel[0] = (Words)first_bf16(rows[i]);
                panel[2] = (Words)second_bf16(rows[i]);
            }
        } else {
            UNROLLED for (int i = 0; i < LANES; i++, panel += 2) *panel = rows[i];
        }
    }
}

/* The same for narrow keys, of which each word has four elements. */
INLINE void transpose_codes(Stored keys, int64_t squares, Words *panel, const int64_t dtype) {
    for (; squares > 0; squares--, keys.offset += sizeof(Words)) {
        Words rows[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) rows[i] = load_words(keys.entries[i] + keys.offset);
        transpose(rows);
        UNROLLED for (int i = 0; i < LANES; i++) {
            if (is_integer(dtype)) {
                panel[0] = even_codes(rows[i]);
                panel[2] = odd_codes(rows[i]);
                panel += 4;
            } else {
                UNROLLED for (int byte = 0; byte < 4; byte++, panel += 2)
                    *panel = (Words)code_in(rows[i], byte, dtype);
            }
        }
    }
}

OUTLINE void transpose_keys(Stored keys, int64_t squares, Words *panel) {
    if (keys.dtype == DTYPE_INT8) transpose_codes(keys, squares, panel, DTYPE_INT8);
    else if (keys.dtype == DTYPE_FP8) transpose_codes(keys, squares, panel, DTYPE_FP8);
    else transpose_floats(keys, squares, panel);
}

/* Returns the elements of each key that one square holds. */
INLINE int64_t square_elements(int64_t dtype) {
    return is_narrow(dtype) ? 4 * LANES : dtype == DTYPE_BF16 ? PAIR : LANES;
}

/* Makes a panel of PAIR keys, whose steps go along the head's dimension. */
static void pack_keys(Stored keys, int64_t dim, Words *panel) {
    const int64_t each = square_elements(keys.dtype), squares = dim / each;
    const int64_t size = element_bytes(keys.dtype), steps = (squares * each) >> is_paired(keys.dtype);
    for (int half = 0; half < 2; half++, keys.entries += LANES) {
        transpose_keys(keys, squares, panel + half);
        if (dim % each == 0) continue;
        Words copies[LANES][2];
        const char *entries[LANES];
        const Stored rest = {keys.entries, keys.offset + squares * each * size, keys.dtype};
        const Stored whole = padded(rest, LANES, dim % each * size, copies, entries);
        transpose_keys(whole, 1, panel + 2 * steps + half);
    }
}

/* Reads one step of a panel of values: PAIR elements of one value, or of two if they are paired. */
INLINE void read_values(Stored values, int64_t step, Words to[2], const int64_t dtype) {
    const char *const *entry = values.entries + (step << is_paired(dtype));
    const char *from = entry[0] + values.offset;
#if DOT_BF16
    if (dtype == DTYPE_BF16) {
        const __m512i first = _mm512_loadu_si512(from);
        const __m512i second = _mm512_loadu_si512(entry[1] + values.offset);
        /* Word i takes element i of both values. The elements of the second are numbered from 32. */
        const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        const Words low = lanes | (lanes + 32) << 16, high = (lanes + 16) | (lanes + 48) << 16;
        to[0] = (Words)_mm512_permutex2var_epi16(first, (__m512i)low, second);
        to[1] = (Words)_mm512_permutex2var_epi16(first, (__m512i)high, second);
        return;
    }
#endif
#if DOT_INT16
    if (dtype == DTYPE_INT8) return read_code_pairs(from, entry[1] + values.offset, to);
#endif
    if (dtype == DTYPE_F32) {
        to[0] = load_words(from);
        to[1] = load_words(from + sizeof(Words));
    } else if (is_narrow(dtype)) {
        read_codes(from, (Floats *)to, dtype);
    } else if (dtype == DTYPE_F16) {
        to[0] = (Words)load_f16(from);
        to[1] = (Words)load_f16(from + sizeof(Halves));
    } else {
        to[0] = (Words)first_bf16(load_words(from));
        to[1] = (Words)second_bf16(load_words(from));
    }
}

/* Puts PAIR sums of values back in order. Unpaired bfloat16 and fp8 are read as their even elements
 * and then their odd ones, which takes the fewest instructions. Paired int8 alternates in fours. */
INLINE void restore_order(float *sums, int64_t dtype) {
    float mixed[PAIR];
    memcpy(mixed, sums, sizeof mixed);
    if (is_integer(dtype))
        for (int i = 0; i < PAIR; i++) sums[i] = mixed[i / 4 % 2 * LANES + i / 8 * 4 + i % 4];
    else if (dtype == DTYPE_FP8 || (dtype == DTYPE_BF16 && !DOT_BF16))
        for (int i = 0; i < LANES; i++) sums[2 * i] = mixed[i], sums[2 * i + 1] = mixed[LANES + i];
}

/* Makes a panel of `columns` elements, at most PAIR, of `count` values. Its steps go along the keys. */
static void pack_values(Stored values, int64_t count, int64_t columns, Words *panel) {
    Words copies[count][2];
    const char *entries[count];
    if (columns < PAIR)
        values = padded(values, count, columns * element_bytes(values.dtype), copies, entries);
    const int64_t steps = count >> is_paired(values.dtype);
    if (values.dtype == DTYPE_BF16)
        for (int64_t t = 0; t < steps; t++) read_values(values, t, panel + 2 * t, DTYPE_BF16);
    else if (values.dtype == DTYPE_F16)
        for (int64_t t = 0; t < steps; t++) read_values(values, t, panel + 2 * t, DTYPE_F16);
    else if (values.dtype == DTYPE_INT8)
        for (int64_t t = 0; t < steps; t++) read_values(values, t, panel + 2 * t, DTYPE_INT8);
    else if (values.dtype == DTYPE_FP8)
        for (int64_t t = 0; t < steps; t++) read_values(values, t, panel + 2 * t, DTYPE_FP8);
    else
        for (int64_t t = 0; t < steps; t++) read_values(values, t, panel + 2 * t, DTYPE_F32);
}

/* For each row i, sums[i] = the sum over t of left[i][t] * panel[t]. */
typedef struct {
    const float *left;
    float *sums;
    int64_t left_pitch, sums_pitch; /* the words between rows */
    int64_t rows, steps;            /* `steps` is even */
    int continues;                  /* whether the chains go on from `sums`, or start at zero */
    const Words *panel;             /* or NULL, to read values straight from `stored` */
    Stored stored;                  /* what the panel was made from */
} Product;

/* Two steps use at most this many lines of stored keys or values, and so prefetch as many. */
#define FETCHES (4 * (int)sizeof(Words) / LINE_BYTES)

/* `dtype` is that of the KV. It matters only if the product is paired. */
INLINE Floats add_step(Floats sums, Words right, Words left, const int dtype) {
#if DOT_BF16
    if (dtype == DTYPE_BF16) return dot_bf16(sums, right, left);
#endif
#if DOT_INT16
    if (dtype == DTYPE_INT8) return (Floats)dot_int16((Ints)sums, right, left);
#endif
#if LANES == 8 && defined(__FMA__)
    return add_product(sums, (Floats)right, (Floats)left); /* fused too, and it stays in registers */
#else
    return fused_lanes((Floats)right, (Floats)left, sums);
#endif
}

/* Computes `rows` rows of a product, from `row` on. Meanwhile it prefetches from `ahead`, at
 * intervals of `pace` bytes. */
INLINE void multiply_tile(const Product *p, int64_t row, const char *ahead, int64_t pace,
                          const int rows, const int packed, const int dtype) {
    const float *left = p->left + row * p->left_pitch;
    float *to = p->sums + row * p->sums_pitch;
    const int64_t pitch = p->sums_pitch;
    Floats sums[TILE_ROWS][2];
    UNROLLED for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (Floats){0};
    if (p->continues) {
        UNROLLED for (int i = 0; i < rows; i++) {
            sums[i][0] = *(Floats *)(to + i * pitch);
            sums[i][1] = *(Floats *)(to + i * pitch + LANES);
        }
    }
    for (int64_t even = 0; even < p->steps; even += 2) {
        UNROLLED for (int n = 0; n < FETCHES; n++, ahead += pace) __builtin_prefetch(ahead);
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            const int64_t t = even + odd;
            Words right[2];
            if (packed) right[0] = p->panel[2 * t], right[1] = p->panel[2 * t + 1];
            else read_values(p->stored, t, right, dtype);
            UNROLLED for (int i = 0; i < rows; i++) {
                const Words factor = spread_word((const char *)(left + i * p->left_pitch + t));
                sums[i][0] = add_step(sums[i][0], right[0], factor, dtype);
                sums[i][1] = add_step(sums[i][1], right[1], factor, dtype);
            }
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        *(Floats *)(to + i * pitch) = sums[i][0];
        *(Floats *)(to + i * pitch + LANES) = sums[i][1];
    }
}

INLINE void multiply_rows(const Product *p, Prefetch *ahead, const int packed, const int dtype) {
    int64_t used = (p->steps << is_paired(dtype)) * PAIR * element_bytes(p->stored.dtype);
    if (is_narrow(p->stored.dtype)) used += used / 16; /* for the scales, which is seldom too little */
    const int64_t share = divide_up(used, divide_up(p->rows, TILE_ROWS));
    for (int64_t row = 0, rows; row < p->rows; row += rows) {
        const int64_t taken = take_bytes(ahead, share), pace = divide_up(taken, p->steps / 2 * FETCHES);
        const char *from = ahead->at - taken;
        /* A tile of one or two rows waits for each multiply-add, so avoid leaving one over. */
        const int64_t rest = p->rows - row;
        rows = rest == TILE_ROWS || rest > TILE_ROWS + 2 ? TILE_ROWS : least(rest, 4);
        switch (rows) {
            case 1: multiply_tile(p, row, from, pace, 1, packed, dtype); break;
            case 2: multiply_tile(p, row, from, pace, 2, packed, dtype); break;
            case 3: multiply_tile(p, row, from, pace, 3, packed, dtype); break;
            case 4: multiply_tile(p, row, from, pace, 4, packed, dtype); break;
            default: multiply_tile(p, row, from, pace, TILE_ROWS, packed, dtype);
        }
    }
}

/* Computes a product, and moves `ahead` on by as many stored bytes as the product uses. */
OUTLINE void multiply(const Product *p, Prefetch *ahead) {
    const int64_t dtype = p->stored.dtype;
    if (!p->panel) {
        if (dtype == DTYPE_BF16) multiply_rows(p, ahead, 0, DTYPE_BF16);
        else if (dtype == DTYPE_INT8) multiply_rows(p, ahead, 0, DTYPE_INT8);
        else multiply_rows(p, ahead, 0, DTYPE_FP8);
    } else if (is_paired_bf16(dtype)) {
        multiply_rows(p, ahead, 1, DTYPE_BF16);
    } else if (is_integer(dtype)) {
        multiply_rows(p, ahead, 1, DTYPE_INT8);
    } else {
        multiply_rows(p, ahead, 1, DTYPE_F32);
    }
}
