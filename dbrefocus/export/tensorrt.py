"""Building TensorRT engines from ONNX.

Networks are strongly typed: the ONNX graph's types set the precision. TensorRT 11 and TensorRT-RTX
share every call made here but one flag.
"""

from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from dbrefocus.errors import InputError


def build_engine(trt: ModuleType, onnx_path: Path) -> bytes:
    """Return a serialised engine. `trt` is the `tensorrt` or `tensorrt_rtx` package."""
    builder = trt.Builder(get_logger(trt))
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, get_logger(trt))
    if not parser.parse_from_file(str(onnx_path)):
        cause = parser.get_error(0).desc() if parser.num_errors else "it is not an ONNX file"
        raise InputError(f"{trt.__name__} cannot read {onnx_path}: {cause}")
    engine = builder.build_serialized_network(network, create_config(trt, builder))
    if engine is None:
        raise InputError(
            f"{trt.__name__} could not build an engine from {onnx_path}: {get_logger(trt).cause}"
        )
    return bytes(engine)


def create_config(trt: ModuleType, builder: Any) -> Any:
    """Return the builder configuration for an engine that a CUDA graph can capture."""
    config = builder.create_builder_config()
    if trt.__name__ == "tensorrt_rtx":  # by default, its engines may allocate while they run
        config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    return config


@cache
def get_logger(trt: ModuleType) -> Any:
    """Return a logger that prints nothing and stores the latest error message in `cause`.

    It is cached because TensorRT retains the first logger that it receives.
    """

    class Logger(trt.ILogger):  # type: ignore[name-defined]
        cause = "it gave no reason"

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.cause = message

    return Logger()
