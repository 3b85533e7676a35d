"""Calibration: how the probe and the medium differ from the acquisition's nominal values."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.errors import InputError

#: The number of overlapping depth windows, each with a separate `trust` and `image_gains` value.
TRUST_DEPTH_COUNT = 6
#: Amplitudes, relative to the median element's, below which an element is weak or dead.
WEAK_GAIN_THRESHOLD = 0.5
DEAD_GAIN_THRESHOLD = 0.05
#: A pair below this fraction of its reciprocal pair's power is not scaled up fully to match it.
#: Without the limit, the measured copper data lose 10 dB.
_WEAK_PAIR_POWER_RATIO = 0.5
#: The slowness map's (depth, lateral) cell counts. Half as many rows lower the correlation by 0.01
#: under a body wall; more rows or more columns gain under 0.005.
SLOWNESS_SHAPE = (64, 128)
#: The maximum magnitude of a cell of the slowness map.
MAX_RELATIVE_SLOWNESS = 0.5
_RMS_EPSILON = 1e-300  # keeps the median rms of all-zero data above zero
Array = NDArray[np.float64]
Medium = tuple[float, float]  # (sound speed in m/s, pulse delay in s)
_VALID_RANGES = {
    "sound_speed_m_s": (100, 20000),
    "slowness": (-MAX_RELATIVE_SLOWNESS, MAX_RELATIVE_SLOWNESS),
    "slowness_size_m": (0, 10),
    "largest_shift_s": (0, 1e-4),
    **dict.fromkeys(["pulse_delay_s", "element_delays_s"], (-0.01, 0.01)),
    **dict.fromkeys(["transmit_gains", "receive_gains"], (-math.inf, math.inf)),
    **dict.fromkeys(["receive_weights", "trust", "reciprocity", "image_gains", "layering"], (0, 1)),
}


@dataclass(frozen=True, eq=False)
class Calibration:
    """The medium and element parameters that the `wave` method used for a frame.

    Element delays, gains and weights are relative to the typical element.
    """

    sound_speed_m_s: float
    #: From firing to the pulse's peak, including the round trip through any lens.
    pulse_delay_s: float
    #: (element,), one way. A linear tilt is indistinguishable from a rotated scene.
    element_delays_s: Array
    transmit_gains: Array  # (element,)
    receive_gains: Array  # (element,)
    receive_weights: Array  # (element,): below one where a channel has excess noise
    trust: Array  # (depth,): the fraction of the echo that the wave model explains, from 0 to 1
    reciprocity: float = 1.0  # the weight of U[t, r] as a prediction of U[r, t]
    #: (depth,): the factor on the fitted reflectivity, from 0 (the model is ignored) to 1.
    image_gains: Array = field(default_factory=lambda: np.ones(TRUST_DEPTH_COUNT))
    layering: float = 0.0  # the fraction of the unexplained echo that depends only on |t − r|
    #: Relative to the uniform medium's. It models aberration and is not a sound speed measurement.
    slowness: Array = field(default_factory=lambda: np.zeros(SLOWNESS_SHAPE))
    #: The map's width, centred on the array, and its depth, measured from the rearmost element.
    slowness_size_m: Array = field(default_factory=lambda: np.zeros(2))
    #: The maximum shift of an echo by motion between the middle of the sequence and either end.
    largest_shift_s: float = 0.0

    @classmethod
    def from_acquisition(cls, acquisition: Acquisition) -> Self:
        """Return the nominal calibration: ideal elements in the acquisition's uniform medium."""
        n_elements = acquisition.n_elements
        return cls(
            sound_speed_m_s=acquisition.sound_speed_m_s,
            pulse_delay_s=acquisition.pulse_delay_s,
            element_delays_s=np.zeros(n_elements),
            transmit_gains=np.ones(n_elements),
            receive_gains=np.ones(n_elements),
            receive_weights=np.ones(n_elements),
            trust=np.ones(TRUST_DEPTH_COUNT),
        )

    @classmethod
    def validate_and_copy(cls, calibration: object, acquisition: Acquisition) -> Self:
        """Return a float64 copy of a user's `calibration`.

        Raise `InputError` if a field is out of range, or its shape does not suit `acquisition`.
        """
        if not isinstance(calibration, cls):
            raise InputError(
                f"the calibration must be a Calibration, not {type(calibration).__name__}"
            )
        nominal = cls.from_acquisition(acquisition)
        values = {}
        for calibration_field in fields(cls):
            name = calibration_field.name
            value = np.array(getattr(calibration, name), float)
            expected_shape = np.shape(getattr(nominal, name))
            if value.shape != expected_shape:
                raise InputError(
                    f"the calibration's {name} has shape {value.shape}, "
                    f"but this probe of {acquisition.n_elements} elements needs {expected_shape}"
                )
            _check_range(name, value)
            values[name] = value if expected_shape else float(value)
        return replace(calibration, **values)  # type: ignore[arg-type]

    def with_estimated_gains(self, multistatic: Tensor) -> Self:
        """Return a copy with gains from the rms of each transmit element and each receiver.

        `multistatic` is (element, sample, receiver), recovered without a wave model.
        """
        pair_power = compute_power(multistatic).mean(dim=1).double().cpu().numpy()
        transmit_rms = np.sqrt(pair_power.mean(axis=1)) + _RMS_EPSILON
        receive_rms = np.sqrt(pair_power.mean(axis=0)) + _RMS_EPSILON
        return replace(
            self,
            transmit_gains=transmit_rms / np.median(transmit_rms),
            receive_gains=receive_rms / np.median(receive_rms),
        )

    @property
    def medium(self) -> Medium:
        """The sound speed and the pulse delay: the only fields that the pixel grid depends on."""
        return self.sound_speed_m_s, self.pulse_delay_s

    @property
    def polarity(self) -> Array:
        """(element,): −1 for an element inverted on both transmit and receive, otherwise 1."""
        is_inverted = (self.transmit_gains < 0) & (self.receive_gains <= -WEAK_GAIN_THRESHOLD)
        return np.where(is_inverted, -1.0, 1.0)

    @property
    def has_aberration(self) -> bool:
        """Whether the slowness map has a non-zero value and a non-zero size."""
        return bool(self.slowness.any() and self.slowness_size_m.all())

    def has_same_paths(self, other: Self) -> bool:
        """Return whether `other` has the same medium and slowness map."""
        names = "medium", "slowness", "slowness_size_m"
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    def has_same_focusing(self, other: Self) -> bool:
        """Return whether `other` gives a beamformer the same table."""
        return (
            self.has_same_paths(other)
            and np.array_equal(self.element_delays_s, other.element_delays_s)
            and np.array_equal(self.polarity, other.polarity)
        )

    @property
    def has_ideal_elements(self) -> bool:
        """Whether every element has zero delay and unit gains."""
        gains = np.r_[self.transmit_gains, self.receive_gains]
        return not self.element_delays_s.any() and bool((gains == 1).all())

    def unwrap_delays(self, period_s: float) -> Self | None:
        """Return a copy with the same phases at `period_s`, from unwrapped delays.

        A negative receive gain becomes a delay of half a period. Return None if no working
        element's delay would change by more than a quarter of a period.
        """
        is_inverted = self.receive_gains < 0
        is_working = np.abs(self.receive_gains) >= WEAK_GAIN_THRESHOLD
        delays_s = self.element_delays_s + is_inverted * period_s / 2
        delays_s[is_working] = np.unwrap(delays_s[is_working], period=period_s)
        delays_s[is_working] -= period_s * np.round(np.median(delays_s[is_working]) / period_s)
        if np.allclose(delays_s[is_working], self.element_delays_s[is_working], atol=period_s / 4):
            return None
        sign = np.where(is_inverted, -1, 1)
        return replace(
            self,
            element_delays_s=delays_s,
            transmit_gains=self.transmit_gains * sign,
            receive_gains=self.receive_gains * sign,
        )

    def remove_piston_and_tilt(self) -> Self:
        """Return a copy whose delays have no mean and no linear trend.

        Those two terms do not change the fit, but they displace the image.
        """
        indices = np.arange(len(self.receive_gains))
        weights = np.abs(self.receive_gains) + 1e-3
        trend = np.polynomial.Polynomial.fit(indices, self.element_delays_s, 1, w=weights)
        return replace(self, element_delays_s=self.element_delays_s - trend(indices))

    def has_same_element_terms(self, other: Self) -> bool:
        """Return whether `other` has the same element delays and gains."""
        names = "element_delays_s", "transmit_gains", "receive_gains"
        return all(np.array_equal(getattr(self, name), getattr(other, name)) for name in names)

    @property
    def faulty_elements(self) -> dict[str, list[int]]:
        """Element indices by fault, such as "dead receivers". Absent faults are omitted."""
        masks = {"noisy receivers": self.receive_weights < WEAK_GAIN_THRESHOLD}
        gains_by_role = {"transmitters": self.transmit_gains, "receivers": self.receive_gains}
        for role, gains in gains_by_role.items():
            magnitude = np.abs(gains)
            is_weak = (magnitude >= DEAD_GAIN_THRESHOLD) & (magnitude < WEAK_GAIN_THRESHOLD)
            masks[f"dead {role}"] = magnitude < DEAD_GAIN_THRESHOLD
            masks[f"weak {role}"] = is_weak
            masks[f"inverted {role}"] = gains <= -WEAK_GAIN_THRESHOLD
        return {fault: np.flatnonzero(mask).tolist() for fault, mask in masks.items() if mask.any()}

    def compute_element_responses(self, frequencies_hz: Tensor, device: torch.device) -> Tensor:
        """Return the complex transmit and receive responses, as (2, frequency, element)."""
        phase = -2 * math.pi * frequencies_hz[:, None] * torch.from_numpy(self.element_delays_s)
        gains = torch.from_numpy(np.stack([self.transmit_gains, self.receive_gains]))
        return (gains[:, None] * torch.exp(1j * phase)).to(device, torch.cfloat)

    def compute_reciprocal_gains(self, device: torch.device) -> Tensor:
        """Return the factor that predicts U[t, r] from U[r, t], as (element, receiver)."""
        pair_gains = np.outer(self.transmit_gains, self.receive_gains)
        denominator = np.maximum(pair_gains.T**2, _WEAK_PAIR_POWER_RATIO * pair_gains**2 + 1e-6)
        factor = (pair_gains * pair_gains.T) / denominator
        return torch.from_numpy(self.reciprocity * factor).to(device, torch.float32)


def _check_range(name: str, value: Array) -> None:
    """Raise `InputError` unless the field `name` is finite and within its valid range."""
    if not np.isfinite(value).all():
        raise InputError(f"the calibration's {name} is not finite")
    low, high = _VALID_RANGES[name]
    is_valid = (low <= value) & (value <= high)
    if not is_valid.all():
        raise InputError(
            f"the calibration's {name} must lie from {low:g} to {high:g}, "
            f"not {value[~is_valid][0]:g}"
        )
