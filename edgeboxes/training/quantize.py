"""Exporting a trained network as an 8-bit ONNX file, which halves its inference time.

ONNX Runtime's own converter leaves the first layer and the upsampling slower than they were in
floats. This one writes a channels-last graph whose input and outputs are bytes, so that its results
are identical on every processor.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from onnx import helper, numpy_helper
from torch import Tensor, fx, nn

from edgeboxes.edges.encoding import OUTPUT_SCALE, OUTPUT_ZERO
from edgeboxes.training.layers import Add, Convolution, Upsample

# Without VNNI, x86 adds pairs of products in 16 bits, which weights of all 8 bits would overflow.
_MAX_WEIGHT = 63
_CLIPPED_FRACTION = 1e-4  # A few outliers would otherwise take most of the 256 levels.
_PIXEL_GROUP = 4  # The fast kernels need a multiple of 4 channels, so 4 RGB pixels are read as one.
_CONTRIB = "com.microsoft"
_LAYER_TYPES = (Convolution, nn.Conv2d, Add, Upsample)


class _Encoding(NamedTuple):
    """A byte stands for `(byte − zero) · scale`."""

    scale: np.float32
    zero: np.uint8


class _Quantized(NamedTuple):
    name: str
    scale: np.float32
    zero: np.uint8


class _LayerTracer(fx.Tracer):  # type: ignore[misc]
    def is_leaf_module(self, module: nn.Module, _name: str) -> bool:
        return isinstance(module, _LAYER_TYPES)


@torch.no_grad()
def export_network(
    model: nn.Module, output_names: Sequence[str], samples: Iterable[Tensor], path: Path
) -> None:
    """Write the named outputs of `model`. The batches `samples` calibrate each layer's range."""
    encodings = _calibrate(model.eval(), samples)
    graph = _LayerTracer().trace(model)
    result = graph.output_node()
    outputs = {name: result.args[0][name] for name in output_names}
    result.args = (outputs,)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

    builder = _GraphBuilder()
    pixels, *layers, _ = graph.nodes
    tensors = {pixels: _Quantized("pixels", np.float32(2 / 255), np.uint8(128))}
    for node in layers:
        layer, inputs = model.get_submodule(node.target), [tensors[each] for each in node.args]
        is_output = node in outputs.values()
        fixed = _Encoding(np.float32(OUTPUT_SCALE), np.uint8(OUTPUT_ZERO))
        tensors[node] = builder.add_layer(layer, inputs, fixed if is_output else encodings[layer])
    onnx.save(builder.build_model({name: tensors[n].name for name, n in outputs.items()}), path)


def _calibrate(model: nn.Module, samples: Iterable[Tensor]) -> dict[nn.Module, _Encoding]:
    ranges = defaultdict(list)

    def record_range(layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        quantiles = _CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION
        ranges[layer].append(np.quantile(output.float().cpu().numpy(), quantiles))

    layers = [each for each in model.modules() if isinstance(each, _LAYER_TYPES)]
    hooks = [layer.register_forward_hook(record_range) for layer in layers]
    for pixels in samples:
        model(pixels)
    for hook in hooks:
        hook.remove()
    encodings = {}
    for layer, pairs in ranges.items():
        # A range that starts at 0 clips to it, which applies the layer's ReLU at no cost.
        low, high = min(np.min(pairs), 0), max(np.max(pairs), 1e-3)
        scale = (high - low) / 255
        encodings[layer] = _Encoding(np.float32(scale), np.uint8(round(-low / scale)))
    return encodings


class _GraphBuilder:
    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add_layer(
        self, layer: nn.Module, inputs: list[_Quantized], encoding: _Encoding
    ) -> _Quantized:
        if isinstance(layer, Upsample):
            return inputs[0]._replace(name=self._add_upsampling(inputs[0].name, inputs[1].name))
        if isinstance(layer, Add):
            first, second = (_to_tie_free_ratio(each, encoding.scale) for each in inputs)
            operands = [*first, *second, np.float32(1), encoding.zero]
            name = self._add_node("QLinearAdd", operands, _CONTRIB)
            return _Quantized(name, *encoding)
        if isinstance(layer, Convolution):
            layer = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
        return _Quantized(self._add_convolution(layer, inputs[0], encoding), *encoding)

    def build_model(self, outputs: dict[str, str]) -> onnx.ModelProto:
        """`outputs` maps each output's name to the tensor that it is."""
        self._nodes += [helper.make_node("Identity", [outputs[name]], [name]) for name in outputs]
        uint8 = onnx.TensorProto.UINT8
        graph = helper.make_graph(
            self._nodes,
            "network",
            [helper.make_tensor_value_info("pixels", uint8, [1, None, None, 3])],
            [helper.make_tensor_value_info(name, uint8, [1, None, None, None]) for name in outputs],
            self._constants,
        )
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(_CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def _add_convolution(self, layer: nn.Conv2d, source: _Quantized, encoding: _Encoding) -> str:
        weights, bias = (each.detach().cpu().numpy() for each in (layer.weight, layer.bias))
        stride, pad = layer.stride[0], layer.padding[0]
        options = {"strides": [stride] * 2, "pads": [pad] * 4}
        steps = np.abs(weights).max(axis=(1, 2, 3)).clip(1e-6) / np.float32(_MAX_WEIGHT)
        weights = _round_weights(weights / steps[:, None, None, None])
        channel_count, is_first = len(weights), source.name == "pixels"
        if is_first:
            weights, left = _regroup_first_kernel(weights, stride, pad)
            bias, steps = (np.tile(each, _PIXEL_GROUP // stride) for each in (bias, steps))
            right = weights.shape[3] - 1 - left
            options = {"strides": [stride, 1], "pads": [pad, left, pad, right]}
            source = source._replace(name=self._add_reshape(source.name, 3 * _PIXEL_GROUP))

        integer_bias = np.rint(bias / (steps * source.scale)).astype(np.int32)
        inputs = [*source, weights, steps, np.int8(0), *encoding, integer_bias]
        name = self._add_node("QLinearConv", inputs, _CONTRIB, channels_last=1, **options)
        return self._add_reshape(name, channel_count) if is_first else name

    def _add_upsampling(self, name: str, reference: str) -> str:
        """Each cell twice and then each row twice, as block copies: Resize copies single bytes."""
        shape = self._add_node("Mul", [self._add_node("Shape", [name]), np.array([1, 2, 2, 1])])
        wider = self._add_node("Concat", [name, name], axis=3)
        doubled = self._add_node("Reshape", [self._add_node("Concat", [wider] * 2, axis=2), shape])
        end = self._add_node("Shape", [reference])
        return self._add_node("Slice", [doubled, np.zeros(4, np.int64), end])

    def _add_reshape(self, name: str, channel_count: int) -> str:
        """The same bytes, with each row divided into cells of `channel_count` channels."""
        return self._add_node("Reshape", [name, np.array([1, 0, -1, channel_count])])

    def _add_node(
        self, operator: str, inputs: Sequence[Any], domain: str = "", **attributes: Any
    ) -> str:
        """Add a node whose inputs are tensors' names or constants, and return its output's name."""
        names = []
        for value in inputs:
            if not isinstance(value, str):
                constant = numpy_helper.from_array(np.asarray(value), f"c{len(self._constants)}")
                self._constants.append(constant)
                value = constant.name
            names.append(value)
        output = f"t{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output


def _to_tie_free_ratio(tensor: _Quantized, output_scale: np.float32) -> _Quantized:
    """The tensor with its scale relative to `output_scale`, as a multiple of 1/1023.

    A sum is then never near a half, where QLinearAdd rounds differently on x86 and on ARM.
    """
    return tensor._replace(scale=np.float32(np.rint(tensor.scale / output_scale * 1023) / 1023))


def _round_weights(weights: NDArray[np.float32]) -> NDArray[np.int8]:
    """Round each weight up or down so that each kernel's sum is preserved.

    Neighbouring pixels are similar, so errors in one kernel then mostly cancel.
    """
    taps = weights.reshape(*weights.shape[:2], -1)
    floors = np.floor(taps)
    totals = np.rint(taps.sum(axis=2).cumsum(axis=1))
    rounded_up = np.diff(totals, axis=1, prepend=0) - floors.sum(axis=2)
    ranks = (floors - taps).argsort(axis=2).argsort(axis=2)  # 0 for the largest remainder.
    return np.asarray(floors + (ranks < rounded_up[..., None]), np.int8).reshape(weights.shape)


def _regroup_first_kernel(
    weights: NDArray[np.int8], stride: int, pad: int
) -> tuple[NDArray[np.int8], int]:
    """A first layer's kernel for groups of pixels, and its left padding in groups.

    All output cells of one group are produced together, as additional channels.
    """
    channels, _, rows, columns = weights.shape
    left = -(-pad // _PIXEL_GROUP)
    starts = range(left * _PIXEL_GROUP - pad, (left + 1) * _PIXEL_GROUP - pad, stride)
    groups = -(-(starts[-1] + columns) // _PIXEL_GROUP)
    wide = np.zeros((len(starts), channels, rows, groups * _PIXEL_GROUP, 3), np.int8)
    for output, start in zip(wide, starts, strict=True):
        output[:, :, start : start + columns] = weights.transpose(0, 2, 3, 1)
    return wide.reshape(-1, rows, groups, 3 * _PIXEL_GROUP).transpose(0, 3, 1, 2), left
