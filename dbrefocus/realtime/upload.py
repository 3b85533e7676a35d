"""Copying a frame to the plan's device, so that the caller may reuse its buffer at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Upload:
    """A frame on the device. If there is a `completion_event`, its copy may still be running."""

    values: Tensor
    completion_event: torch.cuda.Event | None = None

    def get_values_on_current_stream(self) -> Tensor:
        """Return `values`. The current stream waits for the copy, but the host does not."""
        if self.completion_event:
            stream = torch.cuda.current_stream(self.values.device)
            stream.wait_event(self.completion_event)
            self.values.record_stream(stream)
        return self.values


class Uploader:
    """Copies frames to `device`, with their type unchanged.

    Host frames go through pinned memory, on a dedicated CUDA stream. `stream` is the caller's: a
    torch or CuPy stream, a raw handle, or None for whichever is current.
    """

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self._device = device
        self._external_stream: torch.cuda.Stream | None = None
        self._stream_owner = stream  # a CuPy stream is destroyed with its last reference
        if device.type == "cuda":
            self._copy_stream = torch.cuda.Stream(device)
            if stream is not None:
                handle = stream if isinstance(stream, int) else stream.__cuda_stream__()[1]
                self._external_stream = torch.cuda.get_stream_from_external(handle, device)

    def get_caller_stream(self) -> torch.cuda.Stream | None:
        """Return the constructor's `stream`, or else this thread's current one; None on a CPU."""
        if self._device.type != "cuda":
            return None
        return self._external_stream or torch.cuda.current_stream(self._device)

    def __call__(self, values: Tensor, is_torch_tensor: bool, must_copy: bool) -> Upload:
        """Start the copy of `values`. The result of `get_caller_stream` must be the current stream.

        Args:
            values: The frame, on any device.
            is_torch_tensor: False if `values` is a view of another library's array.
            must_copy: Copy `values` even if it is already on the device.
        """
        if values.device == self._device and not must_copy:
            return Upload(values)
        if self._device.type == "cpu":
            return Upload(values.to(self._device, copy=True))
        if values.is_cuda:
            device_values = values.to(self._device, copy=True)
            completion_event = torch.cuda.current_stream().record_event()
            if not is_torch_tensor and not self._external_stream:
                # The other library may overwrite the buffer from an unknown stream.
                completion_event.synchronize()
            return Upload(device_values, completion_event)
        pinned_values = torch.empty_like(values, pin_memory=True).copy_(values)
        with torch.cuda.stream(self._copy_stream):
            device_values = pinned_values.to(self._device, non_blocking=True)
            return Upload(device_values, self._copy_stream.record_event())
