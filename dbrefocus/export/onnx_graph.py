"""Writing a network, or the gradient at its input, as an ONNX graph for one shape."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from onnxscript import ir
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel

from dbrefocus.export.spec import GraphSpec

_OPSET = 22  # the first in which Conv takes bf16
aten = torch.ops.aten


def write_onnx(module: nn.Module, spec: GraphSpec, path: Path) -> None:
    """Export the CPU `module` to `path`. Tracing computes no volume of `spec`'s size."""
    module = module.eval()
    inputs = tuple(torch.empty(shape, dtype=torch.float32) for shape in spec.input_shapes.values())
    with _suppress_exporter_messages():
        program = torch.onnx.export(
            _trace_input_gradient(module, inputs) if spec.is_gradient else module,
            inputs,
            input_names=list(spec.input_shapes),
            output_names=[spec.output_name],
            opset_version=_OPSET,
            verbose=False,
        )
        assert program is not None
        model = program.model
        for node in model.graph:
            node.metadata_props.clear()  # stack traces, with this machine's paths
        if spec.precision == "bf16":
            _upcast_transposed_convolutions(model.graph)
        model.metadata_props.update(spec.metadata)
        program.save(path, external_data=False)


def _trace_input_gradient(module: nn.Module, inputs: Sequence[Tensor]) -> nn.Module:
    """Return the vector-Jacobian product of `module`, traced into operators that ONNX has."""

    def compute_gradient(volume: Tensor, condition: Tensor, cotangent: Tensor) -> Tensor:
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            leaf = volume.detach().requires_grad_()
            return torch.autograd.grad(module(leaf, condition), leaf, cotangent)[0]

    decompositions: Any = torch._decomp.get_decompositions(
        [aten.silu_backward, aten._softmax_backward_data, aten.slice_backward, aten.select_backward]
    )
    decompositions[aten.convolution_backward.default] = _decompose_convolution_backward
    traced = make_fx(compute_gradient, decompositions, "fake", _allow_non_fake_inputs=True)(*inputs)
    for node in traced.graph.nodes:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # the exporter traces again, with other strides
    traced.recompile()
    return traced.eval()


def _decompose_convolution_backward(
    cotangent: Tensor,
    volume: Tensor,
    weight: Tensor,
    _: object,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    *unused: object,
) -> tuple[Tensor, None, None]:
    """Return the input gradient, as the transposed counterpart of the forward convolution."""
    if is_transposed:
        return nn.functional.conv3d(cotangent, weight, None, stride, padding), None, None
    axes = zip(volume.shape[2:], weight.shape[2:], stride, padding, strict=True)
    output_padding = [(size + 2 * margin - kernel) % step for size, kernel, step, margin in axes]
    gradient = nn.functional.conv_transpose3d(
        cotangent, weight, None, stride, padding, output_padding
    )
    return gradient, None, None


def _upcast_transposed_convolutions(graph: ir.Graph) -> None:
    """Convert transposed convolutions to float32: TensorRT-RTX builds none in bf16."""

    def build_cast(value: ir.Value, dtype: ir.DataType) -> ir.Node:
        return ir.node("Cast", [value], {"to": int(dtype)})

    for node in [node for node in graph if node.op_type == "ConvTranspose"]:
        input_casts = [build_cast(value, ir.DataType.FLOAT) for value in node.inputs if value]
        convolution = ir.node(
            node.op_type, [cast.outputs[0] for cast in input_casts], node.attributes
        )
        output_cast = build_cast(convolution.outputs[0], ir.DataType.BFLOAT16)
        new_nodes = [*input_casts, convolution, output_cast]
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], new_nodes, node.outputs, output_cast.outputs
        )


@contextmanager
def _suppress_exporter_messages() -> Iterator[None]:
    """Suppress the exporter's messages about its internals and about unused packages."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
