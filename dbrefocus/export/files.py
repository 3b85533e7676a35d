"""The cached ONNX graph and TensorRT engine of a module, each written on first use."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from dbrefocus.errors import InputError
from dbrefocus.export.spec import GraphSpec
from dbrefocus.export.tensorrt import build_engine


def get_or_create_onnx_file(module: nn.Module, spec: GraphSpec) -> Path:
    """Return the path of the ONNX graph. `module` is on the CPU, at the precision of `spec`."""

    def write_file(path: Path) -> None:
        import_optional_module("onnxscript", "onnx")
        import_module("dbrefocus.export.onnx_graph").write_onnx(module, spec, path)

    return spec.get_or_create_cache_file(".onnx", write_file, torch.__version__)


def get_or_create_engine_file(
    module: nn.Module,
    spec: GraphSpec,
    trt: ModuleType,
    device: torch.device,
    check_engine: Callable[[Path], None],
) -> Path:
    """Return the path of the engine that `trt`, the TensorRT or TensorRT-RTX package, builds.

    On a GPU, a new engine enters the cache only if `check_engine` does not raise.
    """

    def write_file(path: Path) -> None:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            path.write_bytes(build_engine(trt, get_or_create_onnx_file(module, spec)))
        if device.type == "cuda":
            check_engine(path)

    gpu_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "no GPU"
    return spec.get_or_create_cache_file(
        ".engine", write_file, trt.__name__, trt.__version__, gpu_name
    )


def import_optional_module(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise InputError naming the `extra` that installs it."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"'{error.name}' is missing: install dbrefocus's '{extra}' extra"
        ) from error
