"""Compares the strides that padc's tracing gives an op's results with those of eager torch."""

import re
from functools import partial

import torch
from layers import channels_last
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.export._trace import _ignore_backend_decomps
from torch.nn import functional as F
from torch.utils import _pytree as pytree

from padc.frontends.torch.export.layouts import as_in_eager

# Ops that are not dense, not aten's or random. On the GPU, an input that is not contiguous also
# gives another order to the transforms of several axes, and to the batch norms that bypass cuDNN.
LEFT_OUT = r"jiterator|sparse|empty|normal$|_?native_(dropout|batch_norm)|fft\..*[2n]$"


def order(y):
    """The axes of more than one element, from the outermost in memory."""
    axes = [axis for axis, size in enumerate(y.shape) if size > 1 and y.numel()]
    return sorted(axes, key=lambda axis: -y.stride(axis))


def orders(results):
    return [order(y) for y in pytree.tree_leaves(results) if isinstance(y, torch.Tensor)]


def eager(function, arguments, device):
    def place(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)

    return orders(function(*pytree.tree_map_only(torch.Tensor, place, arguments)))


def fake(x, device):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)


def traced(function, arguments, device):
    """Under the modes that export traces with, which is far quicker than exporting."""
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with mode, enable_python_dispatcher(), _ignore_backend_decomps(), as_in_eager():
        fakes = pytree.tree_map_only(torch.Tensor, partial(fake, device=device), arguments)
        return orders(function(*fakes))


def reverse(x):
    axes = range(x.ndim)[::-1]
    return x.permute(*axes).contiguous().permute(*axes)


def layouts(arguments):
    """`arguments` by the name of a layout: that of all its tensors, of the first, or the others."""
    leaves, tree = pytree.tree_flatten(arguments)
    tensors = [n for n, x in enumerate(leaves) if isinstance(x, torch.Tensor) and x.ndim > 1]
    subsets = {"all": tensors, "first": tensors[:1], "others": tensors[1:]}
    leaves = [x.contiguous() if isinstance(x, torch.Tensor) else x for x in leaves]
    yield "contiguous", tree.unflatten(leaves)
    for change in (channels_last, reverse):
        for name, chosen in subsets.items():
            if chosen and (name == "all" or len(tensors) > 1):
                changed = [change(x) if n in chosen else x for n, x in enumerate(leaves)]
                yield f"{change.__name__} {name}", tree.unflatten(changed)


def gradients(function):
    """`function`, followed by the gradients of its operands."""

    def both(*operands):
        operands = [x.detach().requires_grad_() for x in operands]
        y = function(*operands)
        with torch.autograd.set_multithreading_enabled(False):  # as under AOTAutograd
            return y, torch.autograd.grad(y, operands, torch.ones_like(y))

    return both


def image_ops(rank):
    """By name, a function of images of `rank` spatial axes, and the shapes of its operands."""

    def named(name):
        return getattr(F, name.format(rank))

    def norm(function):
        return lambda x: function(x, x.new_zeros(16), x.new_ones(16))

    x, taps = (2, 16, *(6, 8, 10)[:rank]), (3,) * rank
    conv, transposed = named("conv{}d"), named("conv_transpose{}d")
    linear = ("linear", "bilinear", "trilinear")[rank - 1]
    modes = ["nearest", "nearest-exact", "area", linear, *["bicubic"] * (rank == 2)]
    ops = {
        "conv": (conv, x, (8, 16, *taps)),
        "pointwise": (conv, x, (8, 16, *(1,) * rank)),
        "dilated": (partial(conv, dilation=2), x, (8, 16, *taps)),
        "same": (partial(conv, padding="same"), x, (8, 16, *(2,) * rank)),
        "grouped": (partial(conv, groups=2), x, (8, 8, *taps)),
        "depthwise": (partial(conv, groups=16), x, (16, 1, *taps)),
        "unbatched": (conv, x[1:], (8, 16, *taps)),
        "transposed": (partial(transposed, stride=2), x, (16, 8, *taps)),
        "group_norm": (partial(F.group_norm, num_groups=4), x),
        "batch_norm": (norm(F.batch_norm), x),
        "batch_norm_affine": (lambda x, w: F.batch_norm(x, w.detach(), w.detach(), w, w), x, (16,)),
        "batch_norm_training": (norm(partial(F.batch_norm, training=True)), x),
        "instance_norm": (F.instance_norm, x),
        "layer_norm": (partial(F.layer_norm, normalized_shape=x[-1:]), x),
        "rms_norm": (partial(F.rms_norm, normalized_shape=x[-1:]), x),
        "local_response_norm": (partial(F.local_response_norm, size=3), x),
        "softmax": (partial(F.softmax, dim=1), x),
        "log_softmax": (partial(F.log_softmax, dim=1), x),
        "prelu": (F.prelu, x, (16,)),
        "glu": (partial(F.glu, dim=1), x),
        "cat": (lambda x, y: torch.cat([x, y], 1), x, x),
        "channel_shuffle": (partial(F.channel_shuffle, groups=4), x),
        "pixel_shuffle": (partial(F.pixel_shuffle, upscale_factor=2), x),
        "pixel_unshuffle": (partial(F.pixel_unshuffle, downscale_factor=2), x),
    }
    for kind in ("max", "avg", "adaptive_max", "adaptive_avg"):
        ops[f"{kind}_pool"] = (lambda x, kind=kind: named(kind + "_pool{}d")(x, 2), x)
    for mode in ("constant", "reflect", "replicate", "circular"):
        ops[f"pad_{mode}"] = (partial(F.pad, pad=(1, 2) * rank, mode=mode), x)
        ops[f"pad_{mode}_unbatched"] = (ops[f"pad_{mode}"][0], x[1:])
    for mode in modes:
        ops[f"resize_{mode}"] = (partial(F.interpolate, scale_factor=2, mode=mode), x)
    if rank == 2:
        smooth = partial(F.interpolate, scale_factor=0.5, mode="bilinear", antialias=True)
        ops["resize_antialias"] = (smooth, x)
        ops["resize_rgb"] = (ops["resize_bilinear"][0], (2, 3, 6, 8))
        ops["resize_nearest_rgb"] = (ops["resize_nearest"][0], (2, 3, 6, 8))
    if rank > 1:
        ops["grid_sample"] = (partial(F.grid_sample, align_corners=False), x, (2, *taps, rank))
    return ops


def image_cases(dtype=torch.float32, backward=False):
    for rank in (1, 2, 3):
        for name, (function, *shapes) in image_ops(rank).items():
            for layout, operands in layouts([torch.rand(shape).to(dtype) for shape in shapes]):
                yield (
                    f"{name} {rank}d {layout}",
                    gradients(function) if backward else function,
                    operands,
                )


def opinfo_cases(share=slice(None)):
    """The sample with the most axes of each op that torch's own tests know."""
    from torch.testing._internal.common_methods_invocations import op_db

    def axes(sample):
        first, *_ = *pytree.tree_leaves(sample.input), None
        return sum(size > 1 for size in first.shape) if isinstance(first, torch.Tensor) else 0

    for op in op_db[share]:
        if torch.float32 in op.dtypes and not re.match(LEFT_OUT, op.name):
            torch.manual_seed(0)
            samples = [s for s in op.sample_inputs("cpu", torch.float32) if axes(s) > 1]
            for sample in sorted(samples, key=axes)[-1:]:

                def call(x, args, kwargs, op=op):
                    return op(x, *args, **kwargs)

                if all(
                    getattr(x, "layout", torch.strided) == torch.strided
                    for x in pytree.tree_leaves([sample.input, sample.args])
                ):
                    for layout, operands in layouts([sample.input, sample.args, sample.kwargs]):
                        yield f"{op.full_name} {layout}", call, operands
