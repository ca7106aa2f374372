"""The attention ops of ONNX Runtime. ONNX's own come with function bodies.

Queries, keys and values are [batch, heads, time, depth] in here.
"""

import math
from collections.abc import Sequence
from typing import Any

from padc.frontends.onnx.ops import normalisations, operands, quantised
from padc.frontends.onnx.ops.fused import total
from padc.frontends.onnx.ops.operands import require, require_rank
from padc.frontends.onnx.ops.table import MICROSOFT, lowers
from padc.frontends.primitives import arithmetic, functions, indexing, products, reductions, views
from padc.frontends.primitives.arithmetic import equal, where
from padc.frontends.primitives.dtypes import INT32, INT64
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Tensor, full, tabulate


def split_heads(x: Tensor, heads: int) -> Tensor:
    """From [batch, time, heads * depth]. A tensor of four axes is split already."""
    return x if x.ndim == 4 else views.swapaxes(views.reshape(x, [*x.shape[:2], heads, -1]), 1, 2)


def join_heads(x: Tensor) -> Tensor:
    return views.reshape(views.swapaxes(x, 1, 2), [x.shape[0], x.shape[2], x.shape[1] * x.shape[3]])


def scores_of(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """In at least f32. Each head of `key` may serve several of `query`. A `scale` of 0 is unset."""
    batch, heads, steps, depth = query.shape
    shared = views.reshape(query, [batch, key.shape[1], heads // key.shape[1] * steps, depth])
    scores = products.matmul_accumulators(shared, views.swapaxes(key, 2, 3))
    factor = scale or operands.static(depth, "the size of a head") ** -0.5
    return views.reshape(scores, [batch, heads, steps, key.shape[2]]) * factor


def attend(scores: Tensor, value: Tensor) -> Tensor:
    batch, heads, steps, keys = scores.shape
    weights = reductions.softmax(scores, -1).astype(value.dtype)
    shared = views.reshape(weights, [batch, value.shape[1], heads // value.shape[1] * steps, keys])
    y = products.matmul(shared, value)
    return join_heads(views.reshape(y, [batch, heads, steps, value.shape[3]]))


def visible(mask: Tensor, scores: Tensor) -> Tensor:
    """Which scores a mask keeps. It gives each row's length, or a flag for each key or pair."""
    if mask.ndim == 1:
        require(equal(mask.shape[0], scores.shape[0]), "only a length for each row, in a 1-D mask")
        return views.arange(scores.shape[3]) < views.along(mask.astype(INT64), 0, 4)
    require(mask.ndim in (2, 3), f"a mask of at most 3 axes, not {mask}")
    return views.reshape(mask, [mask.shape[0], 1, *[1, *mask.shape[1:]][-2:]]) > 0


@lowers("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10_000.0,
) -> tuple[Tensor, Tensor, Tensor]:
    require_rank(query, 3, "a query")
    parts = [query, key, value]
    if bias is not None:  # Keys and values that come split into heads have theirs already.
        width = query.shape[2]
        biases = views.split(bias, 0, [width, width, bias.shape[0] - width * 2])
        parts = [x + b if x.ndim == 3 else x for x, b in zip(parts, biases)]
    query, key, value = (split_heads(x, num_heads) for x in parts)
    earlier = 0 if past_key is None else past_key.shape[2]
    if past_key is not None and past_value is not None:
        key, value = views.concat([past_key, key], 2), views.concat([past_value, value], 2)
    scores = total(scores_of(query, key, scale), score_bias)
    if mask is not None:
        scores = where(visible(mask, scores), scores, scores + mask_filter_value)
    if unidirectional:
        scores = tabulate(
            scores.shape, lambda at, score: where(at[3] > at[2] + earlier, -math.inf, score), scores
        )
    return attend(scores, value), key, value


def self_attention(
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    score_bias: Tensor | None,
    *,
    qkv_hidden_sizes: Sequence[int] = (),
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    """`projected` holds the queries, keys and values side by side, and `past` the last two."""
    query, key, value = views.split(projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    earlier = [] if past is None else [views.select(past, 0, n) for n in (0, 1)]
    y, *present = multi_head_attention(
        query, key, value, None, mask, score_bias, *earlier, **attributes
    )
    return y, views.stack(present, 0) if present[0].shape[3] == present[1].shape[3] else None


@lowers("Attention", domain=MICROSOFT)
def projected_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = total(products.matmul_accumulators(x, weights), bias).astype(x.dtype)
    return self_attention(projected, mask, past, score_bias, **attributes)


@lowers("QAttention", domain=MICROSOFT)
def quantised_attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    projected = quantised.real_product(x, weights, x_scale, w_scale, x_zero, w_zero, bias)
    return self_attention(projected, mask, past, None, **attributes)


def rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turn pairs of each head's first elements, by the angles for `positions`: [batch, time]."""
    half = operands.static(cos.shape[1], "the size of its tables")
    cosines, sines = (
        views.unsqueeze(reductions.widened(indexing.take(table, positions, 0)), 1)
        for table in (cos, sin)
    )
    step, second = (2, 1) if interleaved else (1, half)
    a, b = (reductions.widened(views.narrow(x, 3, start, half, step)) for start in (0, second))
    pairs = views.stack([a * cosines - b * sines, a * sines + b * cosines], 4 if interleaved else 3)
    turned = views.reshape(pairs.astype(x.dtype), [*x.shape[:3], 2 * half])
    return views.concat([turned, views.slice_axis(x, 3, 2 * half, None)], 3)


@lowers("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Tensor,
    positions: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Tensor:
    """`positions` may be a single number, from which they count up."""
    require(scale == 1 and not is_packed_batching, "no scale and no packed batch")
    cos, sin = (
        views.slice_axis(table, 1, 0, rotary_embedding_dim // 2 or None) for table in (cos, sin)
    )
    heads = x
    if x.ndim == 3:
        count = num_heads or operands.static(
            x.shape[2] // (cos.shape[1] * 2), "its number of heads"
        )
        heads = split_heads(x, count)
    if positions.ndim < 2:
        positions = views.reshape(positions, [1, 1]) + views.arange(heads.shape[2])
    y = rotated(heads, positions, cos, sin, interleaved)
    return join_heads(y) if x.ndim == 3 else y


@lowers("GroupQueryAttention", domain=MICROSOFT)
def grouped_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    longest: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention over a cache, in which each row's newest key lies at its `last_places`."""
    if key is None or value is None:
        packed = split_heads(query, num_heads + 2 * kv_num_heads)
        query, key, value = views.split(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    query, key, value = map(split_heads, (query, key, value), (num_heads, *[kv_num_heads] * 2))
    steps, length = query.shape[2], operands.size(longest)
    last = views.along(last_places.astype(INT64), 0, 4)
    # The first prompt starts the cache, and may be padded behind.
    first = where(equal(length, steps), 0, last + 1 - steps)
    if do_rotary:
        require(cos is not None and sin is not None, "tables of cosines and sines")
        positions = views.squeeze(first, 2, 3) + views.arange(steps)
        query, key = (rotated(x, positions, cos, sin, rotary_interleaved) for x in (query, key))  # type: ignore[arg-type]

    def cached(past: Tensor | None, new: Tensor) -> Tensor:
        def element(at: list[Scalar], start: Scalar) -> Scalar:
            fresh = indexing.read_or(new, views.replaced(at, 2, at[2] - start), 0)
            is_past = past is not None and past.shape[2] != 0
            return where(at[2] < start, indexing.read_or(past, at, 0), fresh) if is_past else fresh  # type: ignore[arg-type]

        capacity = length if past is None else arithmetic.maximum(length, past.shape[2])
        return tabulate(views.replaced(new.shape, 2, capacity), element, first)

    def masked(at: list[Scalar], score: Scalar, start: Scalar, end: Scalar) -> Scalar:
        age = start + at[2] - at[3]
        is_seen = (
            (age >= 0) & (at[3] <= end) & ((age < local_window_size) | (local_window_size < 0))
        )
        return where(
            is_seen, functions.tanh(score / softcap) * softcap if softcap else score, -math.inf
        )

    key, value = cached(past_key, key), cached(past_value, value)
    scores = scores_of(query, key, scale)
    return attend(tabulate(scores.shape, masked, scores, first, last), value), key, value


@lowers("EmbedLayerNormalization", domain=MICROSOFT)
def embed_and_normalise(
    words: Tensor,
    segments: Tensor | None,
    word_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised embeddings, each row's length by `mask`, and the embeddings themselves."""
    places = views.arange(words.shape[1]) if positions is None else positions
    lookups = (word_table, words), (position_table, places), (segment_table, segments)
    summed = total(
        *(indexing.take(table, i, 0) for table, i in lookups if table is not None and i is not None)
    )
    y, *_ = normalisations.layer_norm(summed, scale, shift, epsilon=epsilon)
    lengths = (
        full(words.shape[:1], 0, INT32)
        if mask is None
        else reductions.sum(equal(mask, 1).astype(INT32), [1])
    )
    return y.astype(scale.dtype), lengths, summed.astype(scale.dtype)
