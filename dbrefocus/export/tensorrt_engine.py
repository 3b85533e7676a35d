"""Running a TensorRT engine on torch's memory and stream."""

from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dbrefocus.errors import InputError
from dbrefocus.export.spec import GraphSpec
from dbrefocus.export.tensorrt import get_logger


class TensorRTEngine:
    """The engine at `path` as a function of CUDA tensors, in the order of `spec.input_shapes`.

    A call only enqueues work, in memory that torch owns, so a CUDA graph can capture it.
    """

    def __init__(self, trt: ModuleType, path: Path, spec: GraphSpec, device: torch.device) -> None:
        self._spec = spec
        self._runtime = trt.Runtime(get_logger(trt))
        with torch.cuda.device(device):
            self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if self._engine is None:
                raise InputError(
                    f"{trt.__name__} cannot load the engine {path}: {get_logger(trt).cause}"
                )
        self._trt = trt
        self._path = path
        #: By stream handle. Work that may overlap must not share an execution context.
        self._contexts: dict[int, Any] = {}

    def __call__(self, *inputs: Tensor) -> Tensor:
        spec = self._spec
        inputs = tuple(tensor.contiguous() for tensor in inputs)
        output = inputs[0].new_empty(spec.output_shape)
        tensors = zip([*spec.input_shapes, spec.output_name], [*inputs, output], strict=True)
        with torch.cuda.device_of(output):
            stream_handle = torch.cuda.current_stream().cuda_stream
            context = self._get_context(stream_handle)
            for name, tensor in tensors:
                context.set_tensor_address(name, tensor.data_ptr())
            if not context.execute_async_v3(stream_handle):
                raise RuntimeError(f"TensorRT could not enqueue the network in {self._path}")
        return output

    def _get_context(self, stream_handle: int) -> Any:
        """Return the stream's execution context. A graph's warm-up creates it before capture."""
        if stream_handle not in self._contexts:
            context = self._engine.create_execution_context()
            if context is None:
                raise InputError(
                    f"{self._trt.__name__} cannot run the engine {self._path}: "
                    f"{get_logger(self._trt).cause}"
                )
            self._contexts[stream_handle] = context
        return self._contexts[stream_handle]
