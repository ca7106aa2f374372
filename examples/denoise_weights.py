"""Compiles someone's NsNet2 as a function of one frame: `(features, *state) -> (gains, *state)`."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

import padc
from padc.benchmarks.workloads import NsNet2
from padc.frontends.onnx import true_inputs
from padc.frontends.program import blaming

# Where training loops keep the weights in a checkpoint.
WRAPPERS = ("state_dict", "model_state_dict", "model")
# Besides a GRU, the ONNX ops that may carry something from one frame to another.
ACROSS_FRAMES = {"Conv", "ConvTranspose", "LSTM", "RNN", "Loop", "Scan"}


def compile_file(path: Path, target: str) -> padc.Model:
    if path.suffix.lower() == ".onnx":
        return compile_onnx(path, target)
    return compile_module(from_checkpoint(path), target)


def random_network() -> nn.Module:
    torch.manual_seed(0)
    return NsNet2().eval()


def compile_module(network: nn.Module, target: str) -> padc.Model:
    inputs = [torch.zeros(1, 1, size) for size in (161, 400, 400)]
    return padc.compile(network, inputs, target, threads=1)


def from_checkpoint(path: Path) -> nn.Module:
    """Everyone names the layers their own way, so a linear layer is known by its shape, and a GRU
    by its turn."""
    with blaming(f"cannot read {path} as a state dict"):
        found = torch.load(path, map_location="cpu", weights_only=True)
        found = next((found[key] for key in WRAPPERS if key in found), found)
        theirs = {name: tensor.float() for name, tensor in found.items()}
    network = random_network()
    for layer in network.modules():
        if isinstance(layer, nn.Linear | nn.GRU):
            with blaming(f"{path} is not NsNet2"):
                layer.load_state_dict(take_layer(theirs, layer))
    for extra in theirs:
        raise padc.Error(f"{path} is not NsNet2: it also holds {extra}")
    return network


def take_layer(tensors: dict[str, torch.Tensor], layer: nn.Module) -> dict[str, torch.Tensor]:
    """Remove from `tensors` the first layer that is like `layer`."""
    parts = {name: name.removesuffix("_l0") for name in layer.state_dict()}
    name, part = next(iter(parts.items()))
    shape = layer.get_parameter(name).shape
    key = next((key for key, x in tensors.items() if part in key and x.shape == shape), None)
    if key is None:
        raise ValueError(f"it lacks a {part} of shape {list(shape)}")
    before, _, after = key.rpartition(part)
    return {name: tensors.pop(before + part + after) for name, part in parts.items()}


def compile_onnx(path: Path, target: str) -> padc.Model:
    """The file's own graph. Its first input is the features, and any others are the state."""
    with blaming(f"cannot read {path}"):
        onnx.checker.check_model(model := onnx.load(path))
    inputs = true_inputs(model.graph)
    model.graph.ClearField("input")
    model.graph.input.extend(inputs)
    with blaming(f"cannot stream {path}"):
        if len(model.graph.input) == 1:
            model = expose_state(model)
        if len(model.graph.input) != len(model.graph.output):
            raise ValueError("it must give the gains, and then each state that it takes")
    shapes = [[d.dim_value or 1 for d in x.type.tensor_type.shape.dim] for x in model.graph.input]
    if any(size != 1 for size in shapes[0][:-1]):
        raise padc.Error(f"cannot stream {path}: it takes {shapes[0]}, and not one frame")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, streaming := Path(folder, path.stem + ".onnx"))
        inputs = [np.zeros(shape, np.float32) for shape in shapes]
        return padc.compile(streaming, inputs, target, threads=1)


def expose_state(model: onnx.ModelProto) -> onnx.ModelProto:
    """Make each GRU take and give its state, in a graph that starts every recording from zeros."""
    graph = model.graph
    grus = [node for node in graph.node if node.op_type == "GRU"]
    if not grus:
        raise ValueError("it has no GRU")
    for op in sorted(ACROSS_FRAMES & {node.op_type for node in graph.node}):
        raise ValueError(f"its {op} may need earlier frames")
    del graph.output[1:], graph.value_info[:]
    for number, gru in enumerate(grus):
        options = {a.name: onnx.helper.get_attribute_value(a) for a in gru.attribute}
        if options.get("direction", b"forward") != b"forward":
            raise ValueError("a GRU needs later frames")
        gru.input.extend([""] * (6 - len(gru.input)))
        gru.output.extend([""] * (2 - len(gru.output)))
        gru.input[5], gru.output[1] = f"state{number}", gru.output[1] or f"next_state{number}"
        kind = onnx.TensorProto.FLOAT, [1, 1, options["hidden_size"]]
        graph.input.append(onnx.helper.make_tensor_value_info(gru.input[5], *kind))
        graph.output.append(onnx.helper.make_tensor_value_info(gru.output[1], *kind))
    inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
    return onnx.utils.Extractor(model).extract_model(inputs, outputs)  # less what made the zeros
