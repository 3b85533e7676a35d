"""The back ends that run a network. Each is differentiable with respect to the input volume."""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from dbrefocus.errors import InputError
from dbrefocus.export import files
from dbrefocus.export.spec import GraphSpec
from dbrefocus.export.tensorrt_engine import TensorRTEngine
from dbrefocus.network.precision import DTYPES, TOLERANCES, PrecisionWrapper
from dbrefocus.network.unet import UNet

#: Each back end's module, and the extra that installs it.
_PACKAGES = {
    "onnxruntime": ("onnxruntime", "onnx"),
    "tensorrt": ("tensorrt", "tensorrt"),
    "tensorrt-rtx": ("tensorrt_rtx", "tensorrt-rtx"),
}
NETWORK_BACKENDS = "torch", *_PACKAGES
#: Maps a volume and its condition to the output volume.
type NetworkFunction = Callable[[Tensor, Tensor], Tensor]
#: Runs an exported graph on the inputs that `GraphSpec.input_shapes` lists.
type GraphFunction = Callable[..., Tensor]
_DIVISION_EPSILON = 1e-30
_ONNXRUNTIME_LOG_LEVEL_ERROR = 3


def check_backend_and_precision(backend: str, precision: str) -> None:
    """Raise InputError if `backend` or `precision` is unknown, or the pair is unsupported."""
    for kind, choice, choices in (
        ("network back end", backend, NETWORK_BACKENDS),
        ("precision", precision, DTYPES),
    ):
        if choice not in choices:
            raise InputError(f"unknown {kind} '{choice}': use one of {', '.join(choices)}")
    if (backend, precision) == ("onnxruntime", "bf16"):
        raise InputError("ONNX Runtime has no bf16 convolution: use fp32 or fp16")


def prepare_network(
    network: UNet, backend: str, precision: str, device: torch.device
) -> NetworkFunction:
    """Return a function that runs the CPU module `network` with `backend` on `device`.

    An unavailable back end raises InputError: there is no fallback to another.
    """
    check_backend_and_precision(backend, precision)
    if backend == "torch":
        return PrecisionWrapper(network, precision).to(device)
    supported = list_export_backends(device)
    if backend not in supported:
        alternatives = " or ".join(["torch", *supported])
        raise InputError(f"{backend} does not run on {device}: use {alternatives}")
    return _ExportedNetwork(network, import_backend(backend), precision, device)


def list_export_backends(device: torch.device) -> list[str]:
    """Return the back ends other than torch that support `device`."""
    return [name for name in _PACKAGES if (name == "onnxruntime") == (device.type == "cpu")]


def import_backend(backend: str) -> ModuleType:
    """Return the module of `backend`, or raise InputError if it is not installed."""
    return files.import_optional_module(*_PACKAGES[backend])


def build_graph_spec(
    network: UNet, shape: tuple[int, ...], precision: str, is_gradient: bool
) -> GraphSpec:
    """Return the specification of `network`'s graph for input volumes of `shape`."""
    digest = hashlib.sha256(repr(network.architecture).encode())
    weights = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    digest.update(save(weights))
    return GraphSpec(
        weights_sha256=digest.hexdigest(),
        shape=tuple(shape),
        n_outputs=network.architecture.outputs,
        precision=precision,
        is_gradient=is_gradient,
    )


def export_onnx_file(network: UNet, spec: GraphSpec) -> Path:
    """Return the path of the cached ONNX graph for `spec`, and export it if it is missing."""
    return files.get_or_create_onnx_file(PrecisionWrapper(network, spec.precision), spec)


def export_engine_file(
    network: UNet, spec: GraphSpec, trt: ModuleType, device: torch.device
) -> Path:
    """Return the path of the cached TensorRT engine for `spec`, and build it if it is missing."""

    def check_engine(path: Path) -> None:
        check_graph(TensorRTEngine(trt, path, spec, device), network, spec, device)

    return files.get_or_create_engine_file(
        PrecisionWrapper(network, spec.precision), spec, trt, device, check_engine
    )


def evaluate_graph_and_reference(
    graph: GraphFunction, network: UNet, spec: GraphSpec, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the outputs of `graph` and of float32 torch or autograd, for one random input."""
    generator = torch.Generator().manual_seed(0)
    volume, condition, *cotangent = (
        torch.randn(shape, dtype=torch.float32, generator=generator).to(device)
        for shape in spec.input_shapes.values()
    )
    actual = graph(volume, condition.sigmoid_(), *cotangent)
    with torch.enable_grad():
        expected = deepcopy(network).to(device)(volume.requires_grad_(spec.is_gradient), condition)
        if spec.is_gradient:
            (expected,) = torch.autograd.grad(expected, volume, cotangent)
    return actual, expected


def check_graph(graph: GraphFunction, network: UNet, spec: GraphSpec, device: torch.device) -> None:
    """Raise InputError unless `graph` matches float32 torch within its precision's tolerance."""
    actual, expected = evaluate_graph_and_reference(graph, network, spec, device)
    error = float((actual - expected).norm() / expected.norm())
    limit = TOLERANCES[spec.precision]
    if not error <= limit:
        raise InputError(
            f"the exported {spec.precision} network differs from torch by {error:.2g}, and "
            f"{limit:g} is allowed: use a higher precision, or the torch back end"
        )


def load_graph(
    network: UNet, spec: GraphSpec, package: ModuleType, device: torch.device
) -> GraphFunction:
    """Return a function that runs `spec`'s graph with `package`, from `import_backend`."""
    if package.__name__ == "onnxruntime":
        return _load_onnxruntime_graph(network, spec, package)
    engine_path = export_engine_file(network, spec, package, device)
    return TensorRTEngine(package, engine_path, spec, device)


def _load_onnxruntime_graph(network: UNet, spec: GraphSpec, package: ModuleType) -> GraphFunction:
    options = package.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _ONNXRUNTIME_LOG_LEVEL_ERROR
    # Spinning threads would compete with torch, which runs between the calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    onnx_path = export_onnx_file(network, spec)
    session = package.InferenceSession(onnx_path, options, ["CPUExecutionProvider"])

    def run_session(*inputs: Tensor) -> Tensor:
        arrays = {
            name: tensor.detach().contiguous().numpy()
            for name, tensor in zip(spec.input_shapes, inputs, strict=True)
        }
        return torch.from_numpy(session.run(None, arrays)[0])

    return run_session


class _ExportedNetwork:
    """A `NetworkFunction` that exports the graph for each shape, and its gradient, on first use."""

    def __init__(
        self, network: UNet, package: ModuleType, precision: str, device: torch.device
    ) -> None:
        self._network = network
        self._package = package
        self._precision = precision
        self._device = device
        self._graphs: dict[tuple[torch.Size, bool], GraphFunction] = {}

    def __call__(self, volume: Tensor, condition: Tensor) -> Tensor:
        if volume.requires_grad:
            # Tracing cannot start inside a backward pass.
            self.get_graph(volume.shape, is_gradient=True)
        return _ExportedFunction.apply(self, volume, condition)

    def get_graph(self, shape: torch.Size, is_gradient: bool) -> GraphFunction:
        key = shape, is_gradient
        if key not in self._graphs:
            spec = build_graph_spec(self._network, shape, self._precision, is_gradient)
            self._graphs[key] = load_graph(self._network, spec, self._package, self._device)
        return self._graphs[key]


class _ExportedFunction(torch.autograd.Function):
    """Connects the exported forward and gradient graphs to autograd."""

    @staticmethod
    def forward(
        context: Any, exported: _ExportedNetwork, volume: Tensor, condition: Tensor
    ) -> Tensor:
        context.exported = exported
        context.save_for_backward(volume, condition)
        return exported.get_graph(volume.shape, is_gradient=False)(volume, condition)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[None, Tensor, None]:
        volume, condition = context.saved_tensors
        # The gradient is linear in the cotangent, so scale that to about 1 for fp16's range.
        scale = cotangent.flatten(1).abs().mean(dim=1).clamp(min=_DIVISION_EPSILON)
        scale = scale.view(-1, 1, 1, 1, 1)
        gradient_graph = context.exported.get_graph(volume.shape, is_gradient=True)
        return None, gradient_graph(volume, condition, cotangent / scale) * scale, None
