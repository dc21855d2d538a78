"""The kernels of `Elementwise`. They compute in float32, and their outputs are contiguous.

An input of [tokens, heads, dim] is a pointer and two strides, between tokens and between heads. A
"row" is one head of one token. No value of one token reaches another, so padding may hold NaN.
"""

import triton
import triton.language as tl


@triton.jit
def _sigmoid(x):
    return 1 / (1 + tl.exp(-tl.where(x < -80, -80, x)))


@triton.jit
def _activate(x, FUNCTION: tl.constexpr):
    if FUNCTION == "sigmoid":
        out = _sigmoid(x)
    elif FUNCTION == "silu":
        out = x * _sigmoid(x)
    else:
        # GELU's (1 + tanh(u)) / 2 is sigmoid(2u), with u = sqrt(2 / pi) * (x + 0.044715 x^3).
        out = x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return out


@triton.jit
def _softplus(x):
    power = tl.exp(tl.where(x > 20, 20, x))
    # Adding a small power to 1 would round most of it away, so the series of log(1 + p) is used.
    series = power * (1 - power * (0.5 - power / 3))
    return tl.where(x > 20, x, tl.where(power < 0.01, series, tl.log(1 + power)))


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _tile_rows(tile, ROW_BLOCK: tl.constexpr):
    """Return the numbers of a tile's rows, as a column."""
    return (tile.to(tl.int64) * ROW_BLOCK + tl.arange(0, ROW_BLOCK))[:, None]


@triton.jit(do_not_specialize=["row_count"])
def rms_norm(
    x,
    x_token_stride,
    x_head_stride,
    other,  # the residual if there is a `total`, and else the gate or None
    other_token_stride,
    other_head_stride,
    weight,
    total,
    out,
    row_count,
    epsilon,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr,  # between heads
    FUNCTION: tl.constexpr,  # of the gate, or "none"
    GATE_FIRST: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    rows = _tile_rows(tl.program_id(0), ROW_BLOCK)
    tokens, heads = rows // HEADS, rows % HEADS
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    mask = (rows < row_count) & (dims < DIM)
    values = _load(x + tokens * x_token_stride + heads * x_head_stride + dims, mask)
    if other is not None:
        others = _load(other + tokens * other_token_stride + heads * other_head_stride + dims, mask)
    if total is not None:
        rounded = (values + others).to(total.dtype.element_ty)
        tl.store(total + rows * DIM + dims, rounded, mask)
        values = rounded.to(tl.float32)
    if FUNCTION != "none" and GATE_FIRST:
        values *= _activate(others, FUNCTION)
    values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
    if weight is not None:
        values *= _load(weight + heads * WEIGHT_STRIDE + dims, mask)
    if FUNCTION != "none" and not GATE_FIRST:
        values *= _activate(others, FUNCTION)
    tl.store(out + rows * DIM + dims, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["row_count"])
def apply_gate(
    x,
    x_token_stride,
    x_head_stride,
    gate,
    gate_token_stride,
    gate_head_stride,
    addend,  # contiguous, or None
    out,
    row_count,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATE_STEP: tl.constexpr,  # between the gate's channels: 0 if one value gates a whole row
    FUNCTION: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    rows = _tile_rows(tl.program_id(0), ROW_BLOCK)
    tokens, heads = rows // HEADS, rows % HEADS
    dims = tl.program_id(1) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)[None, :]
    mask = (rows < row_count) & (dims < DIM)
    values = _load(x + tokens * x_token_stride + heads * x_head_stride + dims, mask)
    gate_rows = gate + tokens * gate_token_stride + heads * gate_head_stride
    values *= _activate(_load(gate_rows + dims * GATE_STEP, mask), FUNCTION)
    if addend is not None:
        values += _load(addend + rows * DIM + dims, mask)
    tl.store(out + rows * DIM + dims, values.to(out.dtype.element_ty), mask)


@triton.jit
def _rotate_tile(
    x,
    token_stride,
    head_stride,
    weight,
    out,
    cos,
    sin,
    angle_stride,
    tile,
    token_count,
    epsilon,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    rows = _tile_rows(tile, ROW_BLOCK)
    tokens = rows // HEADS
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    mask = (tokens < token_count) & (dims < DIM)
    turns = mask & (dims < 2 * PAIRS)
    partner_dims = (dims + PAIRS) % (2 * PAIRS)
    starts = x + tokens * token_stride + rows % HEADS * head_stride
    values = _load(starts + dims, mask)
    partners = _load(starts + partner_dims, turns)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / DIM + epsilon)[:, None]
        values *= scale * _load(weight + dims, dims < DIM)
        partners *= scale * _load(weight + partner_dims, dims < 2 * PAIRS)
    angles = tokens * angle_stride + dims % PAIRS
    partners = tl.where(dims < PAIRS, -partners, partners)
    turned = values * _load(cos + angles, turns) + partners * _load(sin + angles, turns)
    values = tl.where(turns, turned, values)
    tl.store(out + rows * DIM + dims, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["token_count", "q_tiles"])
def rotate_heads(
    q,
    q_token_stride,
    q_head_stride,
    k,
    k_token_stride,
    k_head_stride,
    q_weight,  # of its norm, or None for no norm
    k_weight,
    q_out,
    k_out,
    cos,
    sin,
    angle_stride,
    token_count,
    q_tiles,  # the first so many programs work on q, and the others on k
    q_epsilon,
    k_epsilon,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    ROW_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
):
    tile = tl.program_id(0)
    # fmt: off
    if tile < q_tiles:
        _rotate_tile(
            q, q_token_stride, q_head_stride, q_weight, q_out, cos, sin, angle_stride,
            tile, token_count, q_epsilon, Q_HEADS, DIM, PAIRS, ROW_BLOCK, DIM_BLOCK,
        )
    else:
        _rotate_tile(
            k, k_token_stride, k_head_stride, k_weight, k_out, cos, sin, angle_stride,
            tile - q_tiles, token_count, k_epsilon, K_HEADS, DIM, PAIRS, ROW_BLOCK, DIM_BLOCK,
        )
    # fmt: on


@triton.jit
def _first_best(ranks, experts, EXPERT_BLOCK: tl.constexpr):
    """Return each token's best rank, and the first expert that has it, as columns."""
    best = tl.max(ranks, 1)[:, None]
    return best, tl.min(tl.where(ranks == best, experts, EXPERT_BLOCK), 1)[:, None]


@triton.jit
def _in_best_groups(
    ranks,
    experts,
    EXPERTS: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
):
    """Return `ranks`, with -inf outside the groups whose two best experts have the largest sums."""
    groups = experts // (EXPERTS // GROUPS)
    group_ranks = tl.full(ranks.shape, -float("inf"), tl.float32)  # each expert has its group's
    for group in range(GROUPS):
        own = tl.where(groups == group, ranks, -float("inf"))
        best, expert = _first_best(own, experts, EXPERT_BLOCK)
        second = tl.max(tl.where(experts == expert, -float("inf"), own), 1)[:, None]
        group_ranks = tl.where(groups == group, best + second, group_ranks)
    kept = tl.full(ranks.shape, -float("inf"), tl.float32)
    for _ in range(TOP_GROUPS):
        _best, member = _first_best(group_ranks, experts, EXPERT_BLOCK)
        is_in = groups == member // (EXPERTS // GROUPS)
        kept = tl.where(is_in, ranks, kept)
        group_ranks = tl.where(is_in, -float("inf"), group_ranks)
    return kept


@triton.jit(do_not_specialize=["token_count"])
def choose_experts(
    logits,
    token_stride,
    bias,
    weights_out,
    experts_out,
    token_count,
    scale,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    USES_SIGMOID: tl.constexpr,
    NORMALISES: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
):
    tokens = _tile_rows(tl.program_id(0), TOKEN_BLOCK)
    experts = tl.arange(0, EXPERT_BLOCK)[None, :]
    exists = experts < EXPERTS
    scores = _load(logits + tokens * token_stride + experts, exists & (tokens < token_count))
    if USES_SIGMOID:
        scores = _sigmoid(scores)
    else:
        scores = tl.where(exists, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    ranks = scores
    if bias is not None:
        ranks += _load(bias + experts, exists)
    # A token of NaN must still get experts that exist. Its weights stay NaN.
    ranks = tl.where(ranks > -1e30, ranks, -1e30)
    ranks = tl.where(exists, ranks, -float("inf"))
    if TOP_GROUPS < GROUPS:
        ranks = _in_best_groups(ranks, experts, EXPERTS, GROUPS, TOP_GROUPS, EXPERT_BLOCK)

    places = tl.arange(0, TOP_K_BLOCK)[None, :]
    chosen = tl.zeros((TOKEN_BLOCK, TOP_K_BLOCK), tl.int32)
    weights = tl.zeros((TOKEN_BLOCK, TOP_K_BLOCK), tl.float32)
    for place in range(TOP_K):
        _best, expert = _first_best(ranks, experts, EXPERT_BLOCK)
        score = tl.sum(tl.where(experts == expert, scores, 0.0), 1)[:, None]
        chosen = tl.where(places == place, expert, chosen)
        weights = tl.where(places == place, score, weights)
        ranks = tl.where(experts == expert, -float("inf"), ranks)
    if NORMALISES:
        weights /= tl.sum(weights, 1)[:, None] + 1e-20
    mask = (tokens < token_count) & (places < TOP_K)
    tl.store(weights_out + tokens * TOP_K + places, weights * scale, mask)
    tl.store(experts_out + tokens * TOP_K + places, chosen.to(tl.int64), mask)


@triton.jit
def _activated_head(starts, is_token, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr):
    """Return the SiLU of one head of a convolution's output, for a tile of tokens."""
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    return _activate(_load(starts + dims, is_token & (dims < DIM)), "silu")


@triton.jit
def _store_head(out, rows, values, is_token, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr):
    dims = tl.arange(0, DIM_BLOCK)[None, :]
    tl.store(out + rows * DIM + dims, values, is_token & (dims < DIM))


@triton.jit(do_not_specialize=["token_count"])
def prepare_delta(
    mixed,
    mixed_stride,
    beta_logits,
    beta_stride,
    decay_logits,
    decay_stride,
    rate,
    bias,
    q_out,
    k_out,
    v_out,
    log_decay_out,
    beta_out,
    token_count,
    q_scale,
    epsilon,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    DECAYS: tl.constexpr,  # for each head: 1 or K
    TOKEN_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
    DECAY_BLOCK: tl.constexpr,
):
    """A program has one head of v and its gates, and the same head of q and k if there is one."""
    tokens = _tile_rows(tl.program_id(0), TOKEN_BLOCK)
    head = tl.program_id(1)
    is_token = tokens < token_count
    starts = mixed + tokens * mixed_stride
    if head < KEY_HEADS:
        q = _activated_head(starts + head * K, is_token, K, K_BLOCK)
        k = _activated_head(starts + (KEY_HEADS + head) * K, is_token, K, K_BLOCK)
        q *= (tl.rsqrt(tl.sum(q * q, 1) + epsilon) * q_scale)[:, None]
        k *= tl.rsqrt(tl.sum(k * k, 1) + epsilon)[:, None]
        _store_head(q_out, tokens * KEY_HEADS + head, q, is_token, K, K_BLOCK)
        _store_head(k_out, tokens * KEY_HEADS + head, k, is_token, K, K_BLOCK)
    rows = tokens * HEADS + head
    v = _activated_head(starts + 2 * KEY_HEADS * K + head * V, is_token, V, V_BLOCK)
    _store_head(v_out, rows, v, is_token, V, V_BLOCK)

    beta = _sigmoid(_load(beta_logits + tokens * beta_stride + head, is_token))
    tl.store(beta_out + rows, beta, is_token)
    channels = tl.arange(0, DECAY_BLOCK)[None, :]
    places = head * DECAYS + channels
    logits = _load(decay_logits + tokens * decay_stride + places, is_token & (channels < DECAYS))
    logits += _load(bias + places, channels < DECAYS)
    log_decay = tl.load(rate + head) * _softplus(logits)
    _store_head(log_decay_out, rows, log_decay, is_token, DECAYS, DECAY_BLOCK)


@triton.jit(do_not_specialize=["token_count"])
def prepare_mamba(
    mixed,
    mixed_stride,
    dt_logits,
    dt_stride,
    rate,
    bias,
    q_out,
    k_out,
    v_out,
    log_decay_out,
    unscaled_out,
    token_count,
    least_dt,
    most_dt,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TOKEN_BLOCK: tl.constexpr,
    K_BLOCK: tl.constexpr,
    V_BLOCK: tl.constexpr,
):
    """Its programs are those of `prepare_delta`."""
    tokens = _tile_rows(tl.program_id(0), TOKEN_BLOCK)
    head = tl.program_id(1)
    is_token = tokens < token_count
    starts = mixed + tokens * mixed_stride
    if head < KEY_HEADS:
        k = _activated_head(starts + HEADS * V + head * K, is_token, K, K_BLOCK)
        q = _activated_head(starts + HEADS * V + (KEY_HEADS + head) * K, is_token, K, K_BLOCK)
        _store_head(q_out, tokens * KEY_HEADS + head, q, is_token, K, K_BLOCK)
        _store_head(k_out, tokens * KEY_HEADS + head, k, is_token, K, K_BLOCK)
    rows = tokens * HEADS + head
    logits = _load(dt_logits + tokens * dt_stride + head, is_token)
    dt = _softplus(logits + tl.load(bias + head).to(tl.float32))
    dt = tl.where(dt < least_dt, least_dt, tl.where(dt > most_dt, most_dt, dt))
    tl.store(log_decay_out + rows, tl.load(rate + head) * dt, is_token)
    v = _activated_head(starts + head * V, is_token, V, V_BLOCK)
    _store_head(unscaled_out, rows, v, is_token, V, V_BLOCK)
    _store_head(v_out, rows, v * dt, is_token, V, V_BLOCK)
