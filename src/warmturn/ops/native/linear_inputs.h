/* Converts activations to the type and the order that the inner loops read. */
#pragma once

#include "linear_widened.h"

/* The sums of a block's int8 values: for each half of the block, those of the first two and of the
 * last two values of every four. */
typedef struct {
    int16_t of[2][2];
} PairSums;

INLINE float inverse_scale(float largest) { return largest > 1e-30f ? 127 / largest : 0; }

/* Rounds a block to int8, so that its largest magnitude becomes 127, and returns that magnitude.
 * Magnitudes are compared as integers, which makes a NaN the largest. */
#if defined(__AVX2__)
INLINE float round_block(const float *from, int8_t *to, PairSums *sums) {
    __m256i top = _mm256_setzero_si256(), whole[4];
    for (int i = 0; i < 4; i++) {
        const __m256i bits = _mm256_loadu_si256((const __m256i *)from + i);
        top = _mm256_max_epi32(top, _mm256_and_si256(bits, _mm256_set1_epi32(0x7fffffff)));
    }
    top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4e));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xb1));
    const float largest = _mm256_cvtss_f32((__m256)top);
    for (int i = 0; i < 4; i++)
        whole[i] = _mm256_cvtps_epi32(_mm256_loadu_ps(from + 8 * i) * inverse_scale(largest));
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(whole[0], whole[1]),
                                       _mm256_packs_epi32(whole[2], whole[3]));
    /* Packing works within each half of a vector, so the words are out of order. */
    bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    _mm256_storeu_si256((__m256i *)to, bytes);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0x4e));
    pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0xb1));
    const int32_t words[2] = {_mm256_extract_epi32(pairs, 0), _mm256_extract_epi32(pairs, 4)};
    memcpy(sums, words, sizeof words);
    return largest;
}
#else
INLINE float round_block(const float *restrict from, int8_t *restrict to, PairSums *sums) {
    int32_t top = 0;
    for (int i = 0; i < BLOCK; i++) {
        const int32_t size = float_to_bits(from[i]) & 0x7fffffff;
        top = size > top ? size : top;
    }
    const float largest = bits_to_float(top), inverse = inverse_scale(largest);
    /* Adding 1.5 * 2^23 leaves the rounded integer in the float's low bits. */
    for (int i = 0; i < BLOCK; i++) to[i] = float_to_bits(from[i] * inverse + 0x1.8p23f);
    *sums = (PairSums){{{0}}};
    for (int i = 0; i < BLOCK; i++) sums->of[i / 16][i / 2 % 2] += to[i];
    return largest;
}
#endif

INLINE void quantise(const Part *part, const float *values, Quantised *to) {
    PairSums pairs;
    const float scale = round_block(values, to->values, &pairs) / 127;
    const int zero = part->zero, wide = is_wide(part->encoding);
    to->scale = scale;
    if (part->group >= BLOCK) {
        pairs.of[0][0] += pairs.of[1][0];
        pairs.of[0][1] += pairs.of[1][1];
    }
    EACH_HALF {
        const int first = pairs.of[half][0], second = pairs.of[half][1];
        to->corrections[half] = start_dot(-zero * first, -zero * second, wide);
        to->sums[half] = scale * (first + second);
    }
}

/* Returns a block of a row's inputs as float32, using `buffer` if they are not stored so. */
INLINE const float *block_of(const Product *p, const char *row, const int32_t *columns,
                             int64_t first, float *restrict buffer) {
    const int64_t count = least(BLOCK, p->matrix->inputs - first);
    const float *floats = (const float *)row;
    const uint16_t *halves = (const uint16_t *)row;
    if (count == BLOCK && !columns) {
        if (p->dtype == DTYPE_F32) return floats + first;
        for (int i = 0; i < BLOCK; i++) buffer[i] = bf16_to_float(halves[first + i]);
        return buffer;
    }
    for (int64_t i = 0; i < count; i++) {
        const int64_t input = columns ? columns[first + i] : first + i;
        buffer[i] = p->dtype == DTYPE_F32 ? floats[input] : bf16_to_float(halves[input]);
    }
    for (int64_t i = count; i < BLOCK; i++) buffer[i] = 0;
    return buffer;
}

/* Fills a tile's `inputs`. */
static void prepare(const Product *p, const Part *part, const Tile *tile) {
    const int64_t encoding = input_encoding(part);
    const int64_t inputs = p->matrix->inputs, size = input_block_bytes(encoding);
    const int32_t *columns = part->columns ? part->columns + tile->expert * inputs : NULL;
    for (int64_t r = 0; r < tile->rows; r++) {
        const int64_t source = p->x_rows ? p->x_rows[tile->first + r] : tile->first + r;
        const char *row = (const char *)p->x + source * inputs * (p->dtype == DTYPE_F32 ? 4 : 2);
        char *to = tile->inputs + r * size;
        for (int64_t first = 0; first < inputs; first += BLOCK, to += tile->rows * size) {
            float buffer[BLOCK];
            const float *restrict values = block_of(p, row, columns, first, buffer);
            if (is_integer(encoding)) {
                quantise(part, values, (Quantised *)to);
            } else if (encoding == BF16 && DOT_BF16) {
                uint16_t *restrict halves = (uint16_t *)to;
                for (int i = 0; i < BLOCK; i++) halves[i] = float_to_bf16(values[i]);
            } else {
                memcpy(to, values, BLOCK * sizeof *values);
            }
        }
    }
    if (!widens_weights(part, p->rows)) return;
    const int64_t blocks = divide_up(inputs, BLOCK);
    for (int64_t i = 0; i < blocks * tile->rows; i++)
        widen_inputs((Quantised *)tile->inputs + i, widened_inputs(tile, blocks) + i);
}
