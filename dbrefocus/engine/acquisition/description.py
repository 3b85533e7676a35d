"""The probe, the transmit sequence and the sampling of one recording."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from dbrefocus.engine.tensors.arrays import align_pairs, as_aligned_tensor, to_signed_float
from dbrefocus.errors import InputError

MAX_ELEMENTS = 1024
MAX_TRANSMITS = 4096
MAX_SAMPLES = 65536
#: Times that differ by less than this many samples are equal; files store them as float32.
SAMPLE_TOLERANCE = 1e-2
_MAX_TRANSMIT_INTERVAL_S = 10
NON_FINITE_FRAME_MESSAGE = "the frame contains non-finite samples"
_LIKELY_WRONG_UNITS = {
    "Hz": "megahertz",
    "m/s": "millimetres per microsecond",
    "m": "millimetres",
    "s": "microseconds, milliseconds or samples",
}


@dataclass(frozen=True, eq=False)
class Acquisition:
    """The probe geometry, transmit sequence and sampling parameters of a frame.

    A frame is (transmit, sample, receiver), real for RF and complex for IQ, with a receiver for
    every element; those that are not `listening` are ignored. Sample k of transmit n is taken at
    `start_times_s[n] + k / sampling_frequency_hz` on the clock of `delays_s`. The phase of IQ data
    refers to each transmit's first sample. Invalid shapes or values raise `InputError`.
    """

    element_positions_m: NDArray[np.float64]  # (element, xyz): x along the array, z into the medium
    delays_s: NDArray[np.float64]  # (transmit, element)
    apodization: NDArray[np.float64]  # (transmit, element)
    start_times_s: NDArray[np.float64]  # (transmit,)
    n_samples: int
    sampling_frequency_hz: float
    demodulation_frequency_hz: float  # the IQ carrier; for RF, the approximate centre frequency
    is_iq: bool
    sound_speed_m_s: float = 1540.0
    element_width_m: float | None = None  # if None, 0.9 times the pitch
    #: From firing to the pulse's peak, including the round trip through any lens.
    pulse_delay_s: float = 0.0
    listening: NDArray[np.bool_] | None = None  # (transmit, element); None if all elements receive
    #: A scalar, or (transmit,) with the last value unused. If None, the intervals are equal.
    time_to_next_transmit_s: NDArray[np.float64] | float | None = None

    def __post_init__(self) -> None:
        for name in ("element_positions_m", "delays_s", "apodization", "start_times_s"):
            object.__setattr__(self, name, np.array(getattr(self, name), dtype=np.float64))
        self._check_shapes()
        if self.time_to_next_transmit_s is not None:
            object.__setattr__(self, "time_to_next_transmit_s", self._validate_transmit_intervals())
        if self.listening is not None:
            listening = np.array(self.listening, dtype=bool)
            object.__setattr__(self, "listening", None if listening.all() else listening)
        self.delays_s[self.apodization == 0] = 0  # scanners store NaN for inactive elements
        self._check_values()

    def _validate_transmit_intervals(self) -> NDArray[np.float64]:
        """Return `time_to_next_transmit_s` as (transmit,), with zero as the last value."""
        intervals_s = np.array(self.time_to_next_transmit_s, dtype=np.float64)
        if not intervals_s.ndim:
            intervals_s = np.full(self.n_transmits, intervals_s)
        check_shape(
            "time_to_next_transmit_s", intervals_s.shape, (self.n_transmits,), "the delays imply"
        )
        intervals_s = intervals_s[:-1]
        is_valid = (intervals_s != 0) & (np.abs(intervals_s) < _MAX_TRANSMIT_INTERVAL_S)
        if not is_valid.all():
            raise InputError(
                f"time_to_next_transmit_s is {intervals_s[~is_valid][0]:g}, but "
                "the time between transmits must be above zero "
                f"and under {_MAX_TRANSMIT_INTERVAL_S} s: "
                "is it in microseconds?"
            )
        return np.r_[intervals_s, 0]

    def _check_shapes(self) -> None:
        if self.delays_s.ndim != 2:
            raise InputError(f"delays must be (transmit, element), not {self.delays_s.shape}")
        check_size(self.n_transmits, self.n_samples, self.n_elements)
        for name, array, shape in (
            ("element_positions_m", self.element_positions_m, (self.n_elements, 3)),
            ("apodization", self.apodization, self.delays_s.shape),
            ("start_times_s", self.start_times_s, (self.n_transmits,)),
            ("listening", self.listening, self.delays_s.shape),
        ):
            if array is not None:
                check_shape(name, np.shape(array), shape, "the delays imply")

    def _check_values(self) -> None:
        for name, array in (
            ("element positions", self.element_positions_m),
            ("delays of firing elements", self.delays_s),
            ("apodizations", self.apodization),
            ("start times", self.start_times_s),
        ):
            if not np.isfinite(array).all():
                raise InputError(f"{name} contain non-finite values")
        for name, value, low, high, unit in (
            ("sampling frequency", self.sampling_frequency_hz, 1e4, 1e10, "Hz"),
            ("demodulation frequency", self.demodulation_frequency_hz, 1e4, 1e10, "Hz"),
            ("sound speed", self.sound_speed_m_s, 100, 20000, "m/s"),
            ("probe size", np.ptp(self.element_positions_m, axis=0).max(), 1e-5, 1, "m"),
            ("largest delay", np.abs(self.delays_s).max(), 0, 0.01, "s"),
            ("largest start time", np.abs(self.start_times_s).max(), 0, 0.01, "s"),
            ("element width", self.effective_width_m, 0, 0.05, "m"),
            ("pulse delay", self.pulse_delay_s, -1e-4, 1e-4, "s"),
        ):
            if not low <= value <= high:
                raise InputError(
                    f"the {name} is {value:g}, outside {low:g} to {high:g} {unit}: "
                    f"is it in {_LIKELY_WRONG_UNITS[unit]}?"
                )
        delay_span_s = np.ptp(self.delays_s)
        record_duration_s = self.n_samples / self.sampling_frequency_hz
        if delay_span_s > max(4 * record_duration_s, 2e-4):
            raise InputError(
                f"the delays span {delay_span_s:g} s "
                f"and the record only {record_duration_s:.3g} s: "
                f"are they in {_LIKELY_WRONG_UNITS['s']}?"
            )
        if self.listening is not None and not self.listening.any():
            raise InputError("no element listens: every value of listening is False")
        if not self.apodization.any():
            raise InputError("no element fires: every apodization is zero")

    @property
    def n_transmits(self) -> int:
        return self.delays_s.shape[0]

    @property
    def n_elements(self) -> int:
        return self.delays_s.shape[1]

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """(transmit, sample, receiver)."""
        return self.n_transmits, self.n_samples, self.n_elements

    @property
    def dtype(self) -> torch.dtype:
        """The data type of a frame: complex64 for IQ, float32 for RF."""
        return torch.cfloat if self.is_iq else torch.float32

    @property
    def wavelength_m(self) -> float:
        """The wavelength at the demodulation frequency."""
        return self.sound_speed_m_s / self.demodulation_frequency_hz

    @property
    def period_samples(self) -> float:
        """The carrier's period in samples, at least 1."""
        return max(self.sampling_frequency_hz / self.demodulation_frequency_hz, 1.0)

    @property
    def effective_width_m(self) -> float:
        """`element_width_m`, or 0.9 times the median pitch if that is unknown."""
        if self.element_width_m:
            return self.element_width_m
        pitches_m = np.linalg.norm(np.diff(self.element_positions_m, axis=0), axis=1)
        return 0.9 * float(np.median(pitches_m))

    @property
    def transmit_times_s(self) -> NDArray[np.float64] | None:
        """(transmit,): the firing times relative to the middle of the sequence, if known."""
        if self.time_to_next_transmit_s is None:
            return None
        times_s = np.cumsum(self.time_to_next_transmit_s) - self.time_to_next_transmit_s
        return times_s - (times_s.min() + times_s.max()) / 2

    @property
    def normalised_transmit_times(self) -> NDArray[np.float64]:
        """(transmit,): `transmit_times_s` scaled to [−1, 1], or evenly spaced if unknown."""
        if self.n_transmits == 1:
            return np.zeros(1)
        times_s = self.transmit_times_s
        return np.linspace(-1, 1, self.n_transmits) if times_s is None else times_s / times_s.max()

    def select(self, transmits: Sequence[int]) -> Self:
        """Return a copy with only the transmits at these indices, in that order."""
        check_transmits(transmits, self.n_transmits)
        indices = list(transmits)
        times_s = self.transmit_times_s
        intervals_s = None if times_s is None else np.diff(times_s[indices], append=0)
        return replace(
            self,
            delays_s=self.delays_s[indices],
            apodization=self.apodization[indices],
            start_times_s=self.start_times_s[indices],
            listening=None if self.listening is None else self.listening[indices],
            time_to_next_transmit_s=intervals_s,
        )

    def to_multistatic(self) -> Self:
        """Return the acquisition of the recovered data: each element fires alone, at time zero.

        Its time window contains this acquisition's. The window grows by whole samples to cover
        each record, timed from that transmit's first firing, but is not extended before time zero.
        """
        is_active = self.apodization != 0
        first_firing_s = np.where(is_active, self.delays_s, np.inf).min(axis=1)
        since_firing_s = (self.start_times_s - first_firing_s)[is_active.any(axis=1)]
        start_s = float(self.start_times_s.min())
        rate_hz = self.sampling_frequency_hz
        lead_s = start_s - max(since_firing_s.min(), 0)
        lag_s = since_firing_s.max() - start_s
        samples_before = max(math.floor(lead_s * rate_hz + SAMPLE_TOLERANCE), 0)
        samples_after = max(math.ceil(lag_s * rate_hz - SAMPLE_TOLERANCE), -samples_before)
        return replace(
            self,
            delays_s=np.zeros((self.n_elements, self.n_elements)),
            apodization=np.eye(self.n_elements),
            start_times_s=np.full(self.n_elements, start_s - samples_before / rate_hz),
            n_samples=self.n_samples + samples_before + samples_after,
            listening=None,
            time_to_next_transmit_s=None,
        )

    def is_equal_to(self, other: "Acquisition") -> bool:
        """Return whether every field equals that of `other`."""
        return all(map(np.array_equal, astuple(self), astuple(other)))

    def has_same_geometry_and_sampling(self, other: "Acquisition") -> bool:
        """Return whether `other` has the same probe, sampling and multistatic time window."""
        if self.n_samples != other.n_samples:
            return False
        return self.to_multistatic().is_equal_to(other.to_multistatic())

    def view_frame(self, samples: Tensor | ArrayLike) -> Tensor:
        """Validate one frame and return it as a real tensor, with its device and type unchanged.

        The result is (transmit, sample, receiver), with a last axis of I and Q for IQ data. It is
        a view of `samples` wherever their memory layout allows.
        """
        try:
            frame = as_aligned_tensor(samples)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the frame is not an array of numbers: {error}") from error
        is_paired = self.is_iq and not frame.is_complex() and frame.shape[3:] == (2,)
        if frame.shape[: 3 if is_paired else None] != self.frame_shape:
            raise InputError(
                f"the frame has shape {tuple(frame.shape)}, "
                f"but (transmit, sample, receiver) should be {self.frame_shape}"
                + _describe_axis_swap(tuple(frame.shape[:3]), self.frame_shape)
            )
        if not is_paired and frame.is_complex() != self.is_iq:
            raise InputError(
                f"IQ frames must be complex, or have I and Q along a last axis, not {frame.dtype}"
                if self.is_iq
                else f"RF frames must be real, not {frame.dtype}"
            )
        if is_paired and frame.dtype == torch.float32:  # conversion copies any other type
            return align_pairs(frame)
        frame = frame.resolve_conj()
        return torch.view_as_real(frame) if frame.is_complex() else frame

    def convert_frame(self, samples: Tensor | ArrayLike, device: torch.device) -> Tensor:
        """Validate one frame and return it on `device`, as float32 (RF) or complex64 (IQ)."""
        values = to_signed_float(self.view_frame(samples).to(device)).contiguous()
        if not values.sum().isfinite() and not values.isfinite().all():
            raise InputError(NON_FINITE_FRAME_MESSAGE)
        return torch.view_as_complex(values) if self.is_iq else values


def check_shape(
    name: str, actual_shape: tuple[int, ...], expected_shape: tuple[int, ...], expected_source: str
) -> None:
    """Raise `InputError` if the shapes differ. `expected_source` is like "the delays imply"."""
    if actual_shape != expected_shape:
        raise InputError(
            f"{name} has shape {actual_shape}, but {expected_source} {expected_shape}"
            + _describe_axis_swap(actual_shape, expected_shape)
        )


def _describe_axis_swap(actual_shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> str:
    """Return a suffix for an error message if one shape is a permutation of the other."""
    is_permuted = actual_shape != expected_shape and sorted(actual_shape) == sorted(expected_shape)
    return ": its axes are swapped" if is_permuted else ""


def check_size(n_transmits: int, n_samples: int, n_elements: int) -> None:
    """Raise `InputError` if a frame dimension is outside the supported range."""
    for name, count, low, high in (
        ("transmits", n_transmits, 1, MAX_TRANSMITS),
        ("samples", n_samples, 16, MAX_SAMPLES),
        ("elements", n_elements, 2, MAX_ELEMENTS),
    ):
        if not low <= count <= high:
            raise InputError(f"{count} {name} is outside the supported {low} to {high}")


def check_transmits(transmits: Sequence[int], n_transmits: int) -> None:
    """Raise `InputError` unless `transmits` are one or more distinct indices in `n_transmits`."""
    for transmit in transmits:
        if not 0 <= transmit < n_transmits:
            raise InputError(
                f"transmit {transmit} does not exist: they run from 0 to {n_transmits - 1}"
            )
    if not transmits or len(set(transmits)) < len(transmits):
        raise InputError(
            "choose at least one transmit, and none twice: "
            f"transmits has {len(transmits)} indices, {len(set(transmits))} distinct"
        )
