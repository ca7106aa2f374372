"""Ops that torch has no decomposition for, or cannot trace, written in simpler torch ops."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from padc.frontends.torch.decompositions import recurrences
from padc.frontends.torch.decompositions.norms import widened

aten = torch.ops.aten

REDUCTIONS: dict[str, Any] = {"mean": torch.mean, "sum": torch.sum, "none": torch.clone}
BAG_REDUCTIONS = ("sum", "mean", "amax")  # by torch's code for a mode


def ctc_loss(
    log_probs: torch.Tensor,
    targets: torch.Tensor,
    input_lengths: torch.Tensor | Sequence[int],
    target_lengths: torch.Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> torch.Tensor:
    """The forward algorithm, on the labels with a blank before and after each."""
    device, is_batched = log_probs.device, log_probs.ndim == 3
    frames = widened(log_probs if is_batched else log_probs.unsqueeze(1))
    steps, counts = (
        torch.as_tensor(n, device=device).reshape(-1, 1) for n in (input_lengths, target_lengths)
    )
    places = torch.arange(
        2 * targets.shape[-1] + 1, device=device
    )  # labels, with blanks around each
    row_starts = torch.arange(len(counts), device=device)[:, None] * targets.shape[-1]
    starts = row_starts if targets.ndim == 2 else counts.cumsum(0) - counts
    is_label = (places % 2 == 1) & (places // 2 < counts)
    listed = torch.cat([targets.flatten().long(), places[:1] + blank])
    labels = listed[torch.where(is_label, starts + places // 2, len(listed) - 1)]
    may_skip = is_label & (labels != labels.roll(2, 1))
    emissions = frames.gather(2, labels.expand(len(frames), *labels.shape))
    paths = recurrences.ctc_paths(emissions, may_skip, steps.long())
    is_end = (places == 2 * counts) | (places == 2 * counts - 1)
    losses = -torch.where(is_end, paths, -math.inf).logsumexp(1)
    losses = torch.where(losses == math.inf, 0.0, losses) if zero_infinity else losses
    if reduction == "none":
        return (losses if is_batched else losses[0]).to(log_probs.dtype)
    total = (losses / counts[:, 0].clamp(min=1)).mean() if reduction == "mean" else losses.sum()
    return total.to(log_probs.dtype)


def embedding_bag(
    table: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_index: int | None = None,
) -> tuple[torch.Tensor, ...]:
    """The other three results serve only the gradient, and `F.embedding_bag` drops them."""
    count, rows = len(offsets) - include_last_offset, widened(table[indices])
    bags = (
        torch.searchsorted(offsets, torch.arange(len(indices), device=table.device), right=True) - 1
    )
    if padding_index is not None:
        bags = torch.where(indices == padding_index, count, bags)
    rows = rows if weights is None else rows * weights[:, None]
    totals = rows.new_zeros(count + 1, table.shape[1]).scatter_reduce(
        0, bags[:, None].expand(rows.shape), rows, BAG_REDUCTIONS[mode], include_self=False
    )
    return totals[:count].to(table.dtype), *[offsets.new_empty(0)] * 3


def pairwise_distances(x: torch.Tensor, p: float = 2) -> torch.Tensor:
    if len(x) < 2:
        return x.new_empty(0)
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def gaussian_nll_loss(
    x: torch.Tensor,
    target: torch.Tensor,
    var: torch.Tensor | float,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> torch.Tensor:
    """Torch's own raises for a negative variance, which a kernel cannot do. Here that gives NaN."""
    spread = widened(var if isinstance(var, torch.Tensor) else torch.full_like(x, var))
    spread = spread.unsqueeze(-1) if spread.ndim < x.ndim else spread
    spread = torch.where(spread < 0, math.nan, spread.clamp(min=eps))
    losses = (spread.log() + (widened(x) - target) ** 2 / spread + full * math.log(2 * math.pi)) / 2
    return REDUCTIONS[reduction](losses).to(x.dtype)


def bilinear(
    a: torch.Tensor, b: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    y = (torch.einsum("...i,oij->...oj", widened(a), widened(weight)) * b.unsqueeze(-2)).sum(-1)
    return (y if bias is None else y + bias).to(a.dtype)


def add_batch_products(
    x: torch.Tensor, a: torch.Tensor, b: torch.Tensor, **scales: Any
) -> torch.Tensor:
    return torch.addmm(x, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def renormalised_rows(
    table: torch.Tensor, indices: torch.Tensor, most: float, order: float
) -> torch.Tensor:
    """What `F.embedding` does with a `max_norm` to the rows that it reads."""
    is_read = table.new_zeros(len(table), 1, dtype=torch.bool).index_fill(
        0, indices.flatten().long(), True
    )
    norms = torch.linalg.vector_norm(widened(table), order, 1, keepdim=True)
    return torch.where(is_read & (norms > most), table * (most / (norms + 1e-7)), table).to(
        table.dtype
    )


def histogram(x: torch.Tensor, bins: int = 100, least: float = 0, most: float = 0) -> torch.Tensor:
    values = widened(x).flatten()
    low, high = (
        values.aminmax() if least == most else (values.new_full([], n) for n in (least, most))
    )
    low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
    places = ((values - low) * bins / (high - low)).long().clamp(0, bins - 1)
    is_inside = (values >= low) & (values <= high)
    return values.new_zeros(bins).index_add(0, places, is_inside.to(values.dtype)).to(x.dtype)


def covariance(
    x: torch.Tensor,
    correction: int = 1,
    fweights: torch.Tensor | None = None,
    aweights: torch.Tensor | None = None,
) -> torch.Tensor:
    rows = torch.atleast_2d(widened(x))
    ones = rows.new_ones(rows.shape[1])
    counts, reliability = (ones if w is None else ones * w for w in (fweights, aweights))
    weights = counts * reliability
    centred = rows - (rows * weights).sum(1, keepdim=True) / weights.sum()
    share = 1 if aweights is None else (weights * reliability).sum() / weights.sum()
    freedom = (weights.sum() - correction * share).clamp(min=0)
    dtype = torch.result_type(x, 1.0 if aweights is None else aweights)
    return (centred @ (centred * weights).mH / freedom).squeeze().to(dtype)


def correlation(x: torch.Tensor) -> torch.Tensor:
    covariances = torch.atleast_2d(covariance(widened(x)))
    deviations = covariances.diagonal().sqrt()
    result = (covariances / deviations / deviations[:, None]).clamp(-1, 1)
    return result.squeeze().to(torch.result_type(x, 1.0))


def padded(x: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    """Torch cannot trace a circular pad that also crops an open size."""
    if mode == "circular" and has_free_symbols(x) and min(pad) < 0:
        x, pad = F.pad(x, [min(n, 0) for n in pad]), [max(n, 0) for n in pad]
    return F.pad(x, pad, mode, value)


# The calls that export cannot trace, most because they check their operands' values.
UNTRACEABLE: dict[Any, Callable[..., Any]] = {
    F.ctc_loss: ctc_loss,
    F.pad: padded,
    F.pdist: pairwise_distances,  # Torch 2.11 traces that of a single row to the wrong rank.
    aten.istft.default: torch._refs.istft,
    torch.corrcoef: correlation,
    torch.cov: covariance,
    F.gaussian_nll_loss: gaussian_nll_loss,
}


class Traceable(TorchFunctionMode):
    """Replaces each of the `UNTRACEABLE` calls as it is made."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        return UNTRACEABLE.get(function, function)(*args, **(kwargs or {}))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.addbmm.default: add_batch_products,
    aten.bilinear.default: bilinear,
    aten.embedding_renorm.default: renormalised_rows,
    aten.histc.default: histogram,
    aten.embedding_bag.default: embedding_bag,
    aten.embedding_bag.padding_idx: embedding_bag,
    aten._pdist_forward.default: pairwise_distances,
}
