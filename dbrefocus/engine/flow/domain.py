"""The training domain of a flow network: its probe, sampling rate, normalisation and layout."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import smooth_axis
from dbrefocus.errors import InputError
from dbrefocus.kernels import Kernels

#: The paper's IQ rate over its carrier: 12.5 MHz decimated by 3, at 4 MHz.
SAMPLING_TO_CARRIER_RATIO = 25 / 24
_CARRIER_TOLERANCE = 0.12  # relative
_POSITION_TOLERANCE_WAVELENGTHS = 0.05


@dataclass(frozen=True)
class Probe:
    """The array geometry and IQ sampling of a network's training data."""

    element_positions_m: list[list[float]]  # (element, xyz), relative to their mean
    sound_speed_m_s: float
    carrier_hz: float
    sampling_frequency_hz: float  # of IQ data

    @classmethod
    def from_acquisition(cls, acquisition: Acquisition) -> Self:
        """Return `acquisition`'s probe, sampled at the paper's multiple of the carrier."""
        positions_m = acquisition.element_positions_m
        carrier_hz = acquisition.demodulation_frequency_hz
        centred_m = (positions_m - positions_m.mean(axis=0)).round(9).tolist()
        return cls(
            element_positions_m=centred_m,
            sound_speed_m_s=acquisition.sound_speed_m_s,
            carrier_hz=carrier_hz,
            sampling_frequency_hz=carrier_hz * SAMPLING_TO_CARRIER_RATIO,
        )

    @property
    def positions_wavelengths(self) -> Tensor:
        """The element positions (element, xyz), in wavelengths at the carrier."""
        positions_m = torch.tensor(self.element_positions_m, dtype=torch.float64)
        return positions_m * (self.carrier_hz / self.sound_speed_m_s)

    def __str__(self) -> str:
        pitches_m = np.linalg.norm(np.diff(self.element_positions_m, axis=0), axis=1)
        return (
            f"{len(self.element_positions_m)} elements {np.median(pitches_m) * 1e3:.3g} mm apart "
            f"at {self.carrier_hz / 1e6:.3g} MHz"
        )

    def compute_matching_carrier_hz(self, acquisition: Acquisition) -> float:
        """Return the carrier at which `acquisition`'s geometry, in wavelengths, equals this one.

        A mirror image also matches. Raise InputError if no carrier within `_CARRIER_TOLERANCE` of
        the demodulation frequency does.
        """
        other = self.from_acquisition(acquisition)
        expected = self.positions_wavelengths
        actual = other.positions_wavelengths
        detail = ""
        if expected.shape == actual.shape:
            ratio = float(expected.norm() / actual.norm())
            mirrored = actual * actual.new_tensor([-1, 1, 1])
            error_wavelengths = min(
                float((expected - ratio * positions).abs().max())
                for positions in (actual, mirrored)
            )
            if error_wavelengths > _POSITION_TOLERANCE_WAVELENGTHS:
                detail = ", in another arrangement"
            elif abs(ratio - 1) <= _CARRIER_TOLERANCE:
                return other.carrier_hz * ratio
        raise InputError(
            f"the weights were trained for {self}, and this probe has {other}{detail}: use the "
            "wave method, which fits any probe, or make weights for it with 'dbrefocus train'"
        )


@dataclass(frozen=True)
class Normalisation:
    """The scaling that gives I and Q unit variance each."""

    #: The smoothing length of the depth gain normalisation. None applies one gain to all depths.
    levelling_samples: float | None
    clip: float  # the limit on |I| and |Q| in training
    #: The prior variance of whatever the network does not predict; at 1 it predicts everything.
    floor_variance: float

    def compute_reference_amplitude(self, kernels: Kernels, echo_power: Tensor) -> Tensor:
        """Return (time,): the amplitude that maps to 1, for mean complex `echo_power` (time,)."""
        echo_power = echo_power + DIVISION_EPSILON
        trend = torch.ones_like(echo_power)
        if self.levelling_samples:
            local_power = smooth_axis(kernels, echo_power, self.levelling_samples / 4)
            trend = smooth_axis(kernels, local_power.log(), self.levelling_samples).exp()
        return (trend * (echo_power / trend).mean() / 2).sqrt()


@dataclass(frozen=True)
class Domain:
    """The data distribution and layout that a flow network was trained on."""

    probe: Probe
    normalisation: Normalisation
    beam_offsets: int | None  # the diagonal count of `BeamLayout`; None selects `PairLayout`

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        """Return the domain stored in a checkpoint's `header`."""
        probe = Probe(**header["probe"])
        normalisation = Normalisation(**header["normalisation"])
        return cls(probe, normalisation, header["beam_offsets"])

    def to_header(self) -> dict[str, Any]:
        """Return the domain as entries for a checkpoint's header."""
        return asdict(self)
