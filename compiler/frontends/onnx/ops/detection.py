"""Non-maximum suppression."""

import math

from padc.frontends.onnx.ops import operands
from padc.frontends.onnx.ops.table import lowers
from padc.frontends.primitives import control, indexing, reductions, views
from padc.frontends.primitives.arithmetic import clip, equal, maximum, minimum, where
from padc.frontends.primitives.dtypes import FLOAT32, INT64
from padc.frontends.primitives.scalar import Scalar
from padc.frontends.primitives.tensor import Size, Tensor, constant, full, map_elements, tabulate


@lowers("NonMaxSuppression")
def suppress(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """On each trip of a loop, every class of every image keeps its best box that is still in play.

    That box and those which overlap it then leave play, by getting a score of minus infinity.
    """
    operands.require_rank(boxes, 3, "boxes")
    operands.require_rank(scores, 3, "scores")
    images, classes, count = scores.shape
    limit = clip(0 if most is None else operands.size(most), 0, count)
    if 0 in (limit, images, classes):
        return views.nothing([0, 3], INT64)
    overlap, least = (
        constant(default, FLOAT32) if x is None else views.reshape(x, [])
        for x, default in ((iou_threshold, 0), (score_threshold, -math.inf))
    )
    edges = box_edges(boxes, bool(center_point_box))

    def keep_best(trip: Size, states: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        playing, kept = states
        best = reductions.amax(playing, [2], keepdims=True)
        winners = reductions.place_of(best, playing, 2, keepdims=True)

        def remaining(
            at: list[Scalar], score: Scalar, winner: Scalar, allowed: Scalar, *own: Scalar
        ) -> Scalar:
            other = [edge.read(at[0], 0, winner) for edge in edges]
            leaves = equal(at[2], winner) | (intersection_over_union(list(own), other) > allowed)
            return where(leaves, -math.inf, score)

        def recorded(at: list[Scalar], old: Scalar, winner: Scalar, score: Scalar) -> Scalar:
            return where(equal(at[2], trip) & (score > -math.inf), winner, old)

        playing = tabulate(playing.shape, remaining, playing, winners, overlap, *edges)
        return [playing, tabulate(kept.shape, recorded, kept, winners, best)], []

    def goes_on(trip: Scalar, states: list[Tensor]) -> Scalar:
        return (trip < limit) & (reductions.amax(states[0]).read() > -math.inf)

    playing = map_elements(lambda score, bar: where(score > bar, score, -math.inf), scores, least)
    (_, kept), _ = control.repeat_while(
        goes_on, [playing, full([images, classes, limit], -1)], keep_best
    )
    image, kind, rank = indexing.unravel(indexing.true_places(kept >= 0), kept.shape)
    return views.stack([image, kind, indexing.gather(kept, 0, [image, kind, rank])], 1)


def box_edges(boxes: Tensor, by_centre: bool) -> list[Tensor]:
    """The low edges along both axes and then the high ones, each as [images, 1, boxes]."""
    a, b, c, d = (views.unsqueeze(views.select(boxes, 2, number), 1) for number in range(4))
    if by_centre:
        return [a - c / 2, b - d / 2, a + c / 2, b + d / 2]
    return [minimum(a, c), minimum(b, d), maximum(a, c), maximum(b, d)]


def intersection_over_union(first: list[Scalar], second: list[Scalar]) -> Scalar:
    def area(box: list[Scalar]) -> Scalar:
        return maximum(box[2] - box[0], 0) * maximum(box[3] - box[1], 0)

    common = area([*map(maximum, first[:2], second[:2]), *map(minimum, first[2:], second[2:])])
    return where(common > 0, common / (area(first) + area(second) - common), 0)
