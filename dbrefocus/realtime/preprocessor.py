"""Conversion of a scanner's input into the frame that its plan takes."""

import cmath
import math
from dataclasses import astuple, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import compute_ray_geometry
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.preprocessing.layout import FrameExtractor, Layout
from dbrefocus.engine.preprocessing.time_gain import (
    compute_multistatic_gain,
    remove_time_gain,
    validate_time_gain,
)
from dbrefocus.engine.runtime.graphs import GraphedFunction
from dbrefocus.engine.tensors.arrays import as_tensor, to_signed_float
from dbrefocus.errors import InputError

#: Carrier periods kept on each side of a region's echoes, so that its neighbours are fitted too.
_MARGIN_PERIODS = 24
#: An element at a larger angle to a pixel contributes little to it.
_MIN_OBLIQUITY_COSINE = math.cos(math.radians(60))
#: A few thousand pixels locate the first and last echoes to well within the margin.
_SAMPLED_PIXEL_COUNT = 4096
_MIN_CROPPED_SAMPLE_COUNT = 16


class FramePreprocessor:
    """Extracts a frame from a raw buffer, removes its time gain, and crops it in time.

    Args:
        acquisition: The description of the input frames.
        layout: The location of frames in a raw buffer; None if the inputs are frames.
        time_gain: The gain to remove, as (sample,) linear factors; or None.
        region: Keep only the samples that hold the echoes of its pixels. None keeps all.
        device: The plan's device.
        graphs: On a GPU, remove the gain and crop in a CUDA graph.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        layout: Layout | None,
        time_gain: Any,
        region: ImageGrid | None,
        device: torch.device,
        graphs: bool,
    ) -> None:
        if layout:
            _check_layout(layout, acquisition)
        self.input_acquisition = acquisition
        self.layout = layout
        self._extractor = FrameExtractor(layout, device) if layout else None

        sample_range = slice(0, acquisition.n_samples)
        if region:
            sample_range = _compute_echo_sample_range(acquisition, region)
        self._sample_range = sample_range
        offset_s = sample_range.start / acquisition.sampling_frequency_hz
        #: The description of the cropped frames, which the plan takes.
        self.acquisition = replace(
            acquisition,
            start_times_s=acquisition.start_times_s + offset_s,
            n_samples=sample_range.stop - sample_range.start,
        )
        # The phase of IQ data refers to the first sample, which cropping changes.
        self._phasor = cmath.exp(2j * math.pi * acquisition.demodulation_frequency_hz * offset_s)

        self.time_gain: Tensor | None = None  # (input sample,)
        self.image_gain: Tensor | None = None  # (multistatic sample,): restores the gain in images
        if time_gain is not None:
            gain = as_tensor(time_gain if isinstance(time_gain, Tensor) else np.asarray(time_gain))
            gain = validate_time_gain("time_gain", gain, acquisition.n_samples)
            self.time_gain = gain.to(device, copy=True)
            self.image_gain = compute_multistatic_gain(
                self.acquisition, self.time_gain[sample_range]
            )
        self._graphed_conversion = GraphedFunction(
            self._remove_gain_and_crop, device, enabled=graphs
        )

    def has_same_time_gain(self, other: "FramePreprocessor") -> bool:
        """Return whether both have equal time gains, or neither has one."""
        if self.time_gain is None or other.time_gain is None:
            return self.time_gain is other.time_gain
        return self.time_gain.equal(other.time_gain)

    def is_equal_to(self, other: "FramePreprocessor") -> bool:
        """Return whether both have the same input acquisition, layout and time gain."""
        return (
            self.input_acquisition.is_equal_to(other.input_acquisition)
            and _are_layouts_equal(self.layout, other.layout)
            and self.has_same_time_gain(other)
        )

    def view_input(self, frame: Any, part: int) -> Tensor:
        """Validate a frame or raw buffer, and return it with its device and type unchanged."""
        part_count = self.layout.n_parts if self.layout else 1
        if not 0 <= part < part_count:
            raise InputError(f"part {part} does not exist: part must be from 0 to {part_count - 1}")
        if self.layout:
            return self.layout.view_buffer(frame)
        return self.input_acquisition.view_frame(frame)

    def __call__(self, values: Tensor, part: int) -> Tensor:
        """Return the plan's frame from `values`, a result of `view_input` that is on the device.

        It is (transmit, sample, receiver), with I and Q along a fourth axis for IQ data. The next
        call may overwrite it.
        """
        if self._extractor:
            values = self._extractor(values, part)
        is_cropped = self.acquisition.n_samples != self.input_acquisition.n_samples
        if self.time_gain is None and not is_cropped:
            return values
        return self._graphed_conversion(to_signed_float(values).contiguous())

    def _remove_gain_and_crop(self, values: Tensor) -> Tensor:
        is_iq = self.input_acquisition.is_iq
        frame = torch.view_as_complex(values) if is_iq else values
        if self.time_gain is not None:
            frame = remove_time_gain(frame, self.time_gain)
        frame = frame[:, self._sample_range]
        return torch.view_as_real(frame * self._phasor) if is_iq else frame


def _check_layout(layout: Layout, acquisition: Acquisition) -> None:
    if layout.frame_shape != acquisition.frame_shape or bool(layout.q_sign) != acquisition.is_iq:
        raise InputError(
            f"the layout's frames (frame_shape={layout.frame_shape}, q_sign={layout.q_sign}) "
            "do not match the acquisition's "
            f"(frame_shape={acquisition.frame_shape}, is_iq={acquisition.is_iq})"
        )


def _are_layouts_equal(first: Layout | None, second: Layout | None) -> bool:
    if first is None or second is None:
        return first is second
    return all(map(np.array_equal, astuple(first), astuple(second)))


def _compute_echo_sample_range(acquisition: Acquisition, region: ImageGrid) -> slice:
    """Return the range of samples that holds the echoes of the pixels of `region`."""
    elevation_m = acquisition.element_positions_m[:, 1].mean()
    pixels_m = region.compute_positions_m(elevation_m)[region.inside]
    pixel_stride = len(pixels_m) // _SAMPLED_PIXEL_COUNT | 1
    distances_m, cosines = compute_ray_geometry(acquisition, pixels_m[::pixel_stride])
    # Each pixel keeps at least its least oblique element.
    distances_m = distances_m[cosines >= cosines.amax(dim=0).clamp(max=_MIN_OBLIQUITY_COSINE)]
    lags_s = acquisition.delays_s - acquisition.start_times_s[:, None] + acquisition.pulse_delay_s
    lags_s = lags_s[acquisition.apodization != 0]
    margin_s = _MARGIN_PERIODS / acquisition.demodulation_frequency_hz

    def compute_sample_index(distance_m: Tensor, lag_s: float) -> int:
        echo_time_s = 2 * float(distance_m) / acquisition.sound_speed_m_s + lag_s
        return round(echo_time_s * acquisition.sampling_frequency_hz)

    echo_start = compute_sample_index(distances_m.min(), lags_s.min() - margin_s)
    echo_stop = compute_sample_index(distances_m.max(), lags_s.max() + margin_s)
    start = max(echo_start, 0)
    stop = min(echo_stop, acquisition.n_samples)
    if stop - start < min(_MIN_CROPPED_SAMPLE_COUNT, acquisition.n_samples):
        raise InputError(
            "no echo of the image's pixels falls within the record: with a margin, they span "
            f"samples {echo_start} to {echo_stop}, and n_samples is {acquisition.n_samples}"
        )
    return slice(start, stop)
