"""Top tokens, logprobs and keyed sampling. Every sum has an order that only the vocabulary's size
decides, so a row's token doesn't depend on the other rows.

A candidate is an int64 that orders as (score, -token): one `max` finds the best and its token.
"""

import triton
import triton.language as tl

from forerun.backends.logits import SAMPLING_PARAMETERS

CHUNK_SIZE = tl.constexpr(2048)  # logits that one program of the first two kernels reads
_SCAN_SIZE = tl.constexpr(8192)
NO_CANDIDATE = tl.constexpr(-(2**63))
_GOLDEN_RATIO = tl.constexpr(0x9E3779B97F4A7C15)
_PARAMETER_COUNT = tl.constexpr(SAMPLING_PARAMETERS.itemsize // 8)
_SEED, _POSITION, _TOP_K, _INVERSE_TEMPERATURE, _TOP_P, _MIN_SCORE = (
    tl.constexpr(index) for index in range(_PARAMETER_COUNT.value)
)


@triton.jit
def _load_float_parameter(parameters: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return tl.load(parameters + field).to(tl.float64, bitcast=True).to(tl.float32)


@triton.jit
def _order_bits(bits: tl.tensor) -> tl.tensor:
    """Between a float32's bits and an int32 with the same order, in either direction."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def encode_candidates(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """NaN is the best, so that it is noticed."""
    ordered = _order_bits(tl.where(scores == 0, 0.0, scores).to(tl.int32, bitcast=True))
    ordered = tl.where(scores != scores, 0x7FFFFFFF, ordered)
    return (ordered.to(tl.int64) << 32) | (0x7FFFFFFF - tokens).to(tl.int64)


@triton.jit
def _decode_score(candidate: tl.tensor) -> tl.tensor:
    return _order_bits((candidate >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def decode_index(candidate: tl.tensor) -> tl.tensor:
    return 0x7FFFFFFF - candidate.to(tl.int32)


@triton.jit
def _hash_splitmix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _compute_noise(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The Gumbel noise of sampling/noise.py, in float32."""
    key = _hash_splitmix64(seed.to(tl.uint64, bitcast=True) + _GOLDEN_RATIO)
    key = _hash_splitmix64(key + position.to(tl.uint64) * _GOLDEN_RATIO)
    bits = _hash_splitmix64(key + tokens.to(tl.uint64) * _GOLDEN_RATIO) >> 12
    u = (bits.to(tl.float32) + 0.5) * 2.0**-52
    complement = ((bits ^ 0xFFFFFFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-52
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # of -log(1 - u)
    return -tl.log(tl.where(u < 0.04, series, -tl.log(complement)))


@triton.jit
def write_noise(
    seeds: tl.tensor, positions: tl.tensor, tokens: tl.tensor, out: tl.tensor, width: tl.int32
) -> None:
    """out[row, column]: the noise of `tokens[column]`, for each row's seed and position."""
    row = tl.program_id(0)
    columns = tl.program_id(1) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    own_tokens = tl.load(tokens + columns, columns < width, 0)
    noise = _compute_noise(tl.load(seeds + row), tl.load(positions + row), own_tokens)
    tl.store(out + row * width + columns, noise, columns < width)


@triton.jit(do_not_specialize=["top_count"])
def reduce_chunks(
    logits: tl.tensor,
    scores: tl.tensor,
    candidates: tl.tensor,
    weight_sums: tl.tensor,
    vocabulary_size: tl.int32,
    top_count: tl.int32,
) -> None:
    """candidates[row, chunk] has the best of `scores`, then the `top_count` best of `logits`.

    weight_sums[row, chunk] is the sum of exp(logit - the chunk's best logit).
    """
    row = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    mask = tokens < vocabulary_size
    chunk = row * tl.num_programs(1) + tl.program_id(1)
    out = candidates + chunk * (top_count + 1)
    own_scores = tl.load(scores + row * vocabulary_size + tokens, mask, float("-inf"))
    own_logits = tl.load(logits + row * vocabulary_size + tokens, mask, float("-inf"))
    tl.store(out, tl.max(encode_candidates(own_scores, tokens)))
    weights = tl.exp(own_logits - tl.maximum(tl.max(own_logits), -3e38))
    tl.store(weight_sums + chunk, tl.sum(weights))
    remaining = encode_candidates(own_logits, tokens)
    for rank in range(top_count):
        best = tl.max(remaining)
        tl.store(out + 1 + rank, best)
        remaining = tl.where(remaining == best, NO_CANDIDATE, remaining)


@triton.jit
def _load_candidates(
    candidates: tl.tensor,
    index: tl.tensor,
    top_count: tl.int32,
    chunk_count: tl.int32,
    padded_chunk_count: tl.constexpr,
) -> tl.tensor:
    """Entry `index` of each chunk's list, for this program's row."""
    chunks = tl.arange(0, padded_chunk_count)
    offsets = (tl.program_id(0) * chunk_count + chunks) * (top_count + 1) + index
    return tl.load(candidates + offsets, chunks < chunk_count, NO_CANDIDATE)


@triton.jit(do_not_specialize=["top_count"])
def add_noise(
    scores: tl.tensor,
    candidates: tl.tensor,
    parameters: tl.tensor,
    noisy_scores: tl.tensor,
    vocabulary_size: tl.int32,
    top_count: tl.int32,
    padded_chunk_count: tl.constexpr,
) -> None:
    """(score - best score) / temperature + noise, or -inf for a token that min-p removes."""
    row = tl.program_id(0).to(tl.int64)
    parameters += row * _PARAMETER_COUNT
    inverse_temperature = _load_float_parameter(parameters, _INVERSE_TEMPERATURE)
    if inverse_temperature > 0:
        best = _load_candidates(candidates, 0, top_count, tl.num_programs(1), padded_chunk_count)
        tokens = tl.program_id(1) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
        offsets = row * vocabulary_size + tokens
        own_scores = tl.load(scores + offsets, tokens < vocabulary_size, 0.0)
        scaled = (own_scores - _decode_score(tl.max(best))) * inverse_temperature
        noise = _compute_noise(tl.load(parameters + _SEED), tl.load(parameters + _POSITION), tokens)
        is_allowed = scaled >= _load_float_parameter(parameters, _MIN_SCORE)
        noisy = tl.where(is_allowed, scaled + noise, float("-inf"))
        tl.store(noisy_scores + offsets, noisy, tokens < vocabulary_size)


@triton.jit
def _find_top_k_threshold(
    scores: tl.tensor, max_score: tl.tensor, top_k: tl.tensor, vocabulary_size: tl.int32
) -> tl.tensor:
    """A score that just the `top_k` best and their equals exceed, by bisection of its bits."""
    low = tl.full([], -0x7F800001, tl.int64)  # -inf
    high = _order_bits(max_score.to(tl.int32, bitcast=True)).to(tl.int64)
    while high - low > 1:
        middle = (low + high) >> 1
        threshold = _order_bits(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        counts = tl.zeros([_SCAN_SIZE], tl.int32)
        for start in tl.range(0, vocabulary_size, _SCAN_SIZE, loop_unroll_factor=4):
            tokens = start + tl.arange(0, _SCAN_SIZE)
            counts += tl.load(scores + tokens, tokens < vocabulary_size, float("-inf")) > threshold
        count = tl.sum(counts)
        low = tl.where(count >= top_k, middle, low)
        high = tl.where(count <= top_k, middle, high)
    return _order_bits(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _scan_above(
    scores: tl.tensor,
    noisy_scores: tl.tensor,
    threshold: tl.tensor,
    max_score: tl.tensor,
    inverse_temperature: tl.tensor,
    vocabulary_size: tl.int32,
) -> tl.tensor:
    """The total weight of the tokens whose score exceeds `threshold`, and the winner among them."""
    weights = tl.zeros([_SCAN_SIZE], tl.float32)
    best_noisy = tl.full([_SCAN_SIZE], float("-inf"), tl.float32)
    best_starts = tl.zeros([_SCAN_SIZE], tl.int32)
    for start in tl.range(0, vocabulary_size, _SCAN_SIZE):
        tokens = start + tl.arange(0, _SCAN_SIZE)
        own_scores = tl.load(scores + tokens, tokens < vocabulary_size, float("-inf"))
        noisy = tl.load(noisy_scores + tokens, tokens < vocabulary_size, float("-inf"))
        is_above = own_scores > threshold
        weights += tl.where(is_above, tl.exp((own_scores - max_score) * inverse_temperature), 0.0)
        is_better = is_above & (noisy > best_noisy)
        best_noisy = tl.where(is_better, noisy, best_noisy)
        best_starts = tl.where(is_better, start, best_starts)
    best = tl.max(encode_candidates(best_noisy, best_starts + tl.arange(0, _SCAN_SIZE)))
    return tl.sum(weights), decode_index(best)


@triton.jit
def _sample_token(
    scores: tl.tensor,
    noisy_scores: tl.tensor,
    parameters: tl.tensor,
    max_score: tl.tensor,
    vocabulary_size: tl.int32,
) -> tl.tensor:
    """As `Distribution.sample` does: the winner among more tokens than the nucleus is also its
    winner if it lies inside, and if not, no token as unlikely does. So nothing is sorted."""
    top_k = tl.load(parameters + _TOP_K)
    top_p = _load_float_parameter(parameters, _TOP_P)
    constants = max_score, _load_float_parameter(parameters, _INVERSE_TEMPERATURE), vocabulary_size
    threshold = float("-inf")
    if (top_k > 0) & (top_k < vocabulary_size):
        threshold = _find_top_k_threshold(scores, max_score, top_k, vocabulary_size)
    total_weight, token = _scan_above(scores, noisy_scores, threshold, *constants)
    is_unchecked = (top_p < 1) & (tl.load(scores + token) < max_score)
    while is_unchecked:
        weight, next_token = _scan_above(scores, noisy_scores, tl.load(scores + token), *constants)
        is_outside = weight >= top_p * total_weight
        token = tl.where(is_outside, next_token, token)
        is_unchecked = is_outside & (tl.load(scores + token) < max_score)
    return token


@triton.jit(do_not_specialize=["top_count"])
def select_tokens(
    logits: tl.tensor,
    scores: tl.tensor,
    noisy_scores: tl.tensor,
    candidates: tl.tensor,
    weight_sums: tl.tensor,
    parameters: tl.tensor,
    tokens_out: tl.tensor,
    logprobs_out: tl.tensor,
    vocabulary_size: tl.int32,
    top_count: tl.int32,
    chunk_count: tl.int32,
    padded_chunk_count: tl.constexpr,
) -> None:
    """A row's `top_count` best tokens and then its sampled one, with their logprobs.

    The sampled token is -1 if the row isn't to be sampled, or if its best score isn't finite.
    """
    row = tl.program_id(0).to(tl.int64)
    tokens_out += row * (top_count + 1)
    logprobs_out += row * (top_count + 1)
    chunks = tl.arange(0, padded_chunk_count)
    sizes = top_count, chunk_count
    heads = _load_candidates(candidates, 1, *sizes, padded_chunk_count)
    max_logit = _decode_score(tl.max(heads))
    sums = tl.load(weight_sums + row * chunk_count + chunks, chunks < chunk_count, 0.0)
    sums = tl.where(chunks < chunk_count, sums * tl.exp(_decode_score(heads) - max_logit), 0.0)
    log_sum = tl.log(tl.sum(sums))

    cursors = tl.full([padded_chunk_count], 1, tl.int32)
    for rank in range(top_count):
        heads = _load_candidates(candidates, cursors, *sizes, padded_chunk_count)
        best = tl.max(heads)
        tl.store(tokens_out + rank, decode_index(best))
        tl.store(logprobs_out + rank, _decode_score(best) - max_logit - log_sum)
        cursors += heads == best

    token = -1
    if parameters is not None:
        parameters += row * _PARAMETER_COUNT
        best_score = tl.max(_load_candidates(candidates, 0, *sizes, padded_chunk_count))
        max_score = _decode_score(best_score)
        inverse_temperature = _load_float_parameter(parameters, _INVERSE_TEMPERATURE)
        if (tl.abs(max_score) < float("inf")) & (inverse_temperature >= 0):
            token = decode_index(best_score)
            if inverse_temperature > 0:
                offset = row * vocabulary_size
                token = _sample_token(
                    scores + offset, noisy_scores + offset, parameters, max_score, vocabulary_size
                )
    logit = tl.load(logits + row * vocabulary_size + tl.maximum(token, 0))
    tl.store(tokens_out + top_count, token)
    tl.store(logprobs_out + top_count, logit - max_logit - log_sum)
