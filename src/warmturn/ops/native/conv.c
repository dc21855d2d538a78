/* The causal convolution. An output is the same chain of multiply-adds wherever a sequence is cut. */
#include "mixing.h"
#include "threads.h"
#include "vector.h"

/* The channels are divided among threads in parts of this size. */
#define CHANNELS 512
/* A part of one token is too short for the CPU to prefetch, so that of a later token is prefetched. */
#define TOKENS_AHEAD 2
/* Below this many products, another thread costs more than it saves. */
#define SHARED_WORK 16384

typedef struct {
    const Conv *conv;
    const Step *step;
    const Pool *states;
    Rows x, out;
} ConvCall;

/* Returns a span's input at index `token`. A negative index is an earlier input, from its state. */
INLINE const float *input_at(const ConvCall *call, const Span *span, int64_t token) {
    if (token >= 0) return row_of(call->x, span->row + token);
    return state_in(call->states, span->slot) + (token + call->conv->width - 1) * call->conv->channels;
}

/* Writes one token's output in the channels [first, end). */
INLINE void convolve_token(const ConvCall *call, const Span *span, int64_t token, int64_t first,
                           int64_t end) {
    const Conv c = *call->conv;
    const float *inputs[c.width];
    for (int64_t tap = 0; tap < c.width; tap++)
        inputs[tap] = input_at(call, span, token + tap + 1 - c.width);
    float *out = row_of(call->out, span->row + token);
    const int64_t later = span->row + least(token + TOKENS_AHEAD, span->tokens - 1);
    int64_t i = first;
    for (; i + LANES <= end; i += LANES) {
        __builtin_prefetch(row_of(call->x, later) + i);
        __builtin_prefetch(row_of(call->out, later) + i, 1);
        Floats sum = c.bias ? *(const Floats *)(c.bias + i) : (Floats){0};
        for (int64_t tap = 0; tap < c.width; tap++) {
            const Floats weights = *(const Floats *)(c.taps + tap * c.channels + i);
            sum = fused_lanes(*(const Floats *)(inputs[tap] + i), weights, sum);
        }
        *(Floats *)(out + i) = sum;
    }
    for (; i < end; i++) {
        float sum = c.bias ? c.bias[i] : 0;
        for (int64_t tap = 0; tap < c.width; tap++)
            sum = fused(inputs[tap][i], c.taps[tap * c.channels + i], sum);
        out[i] = sum;
    }
}

static void convolve_part(const void *context, int64_t part, int thread) {
    const ConvCall *call = context;
    const Step *step = call->step;
    const int64_t channels = call->conv->channels, history = call->conv->width - 1;
    const int64_t first = part * CHANNELS, size = least(CHANNELS, channels - first);
    for (const Span *span = step->spans; span < step->spans + step->count; span++) {
        for (int64_t token = 0; token < span->tokens; token++)
            convolve_token(call, span, token, first, first + size);
        for (int64_t at = span->first_stop; at < span->end_stop; at++) {
            const Stop stop = step->stops[at];
            for (int64_t old = 0; old < history; old++)
                memcpy(state_in(call->states, stop.slot) + old * channels + first,
                       input_at(call, span, stop.tokens + old - history) + first, size * sizeof(float));
        }
    }
}

void wt_conv(const Conv *c, const Step *step, const Pool *states, Rows x, Rows out) {
    const ConvCall call = {c, step, states, x, out};
    const int shared = step->rows * c->channels * c->width > SHARED_WORK;
    parallel_for(divide_up(c->channels, CHANNELS), shared, convolve_part, &call);
}
