"""HG for a scene that moves along the beam during the transmit sequence.

Each pixel's echo is shifted in proportion to its velocity and to the time of its transmit. Any
velocity is interpolated from a few evenly spaced velocity samples: a pixel is distributed over one
image per sample with least-squares weights, and each image's echo is shifted exactly.
"""

import math

import torch
from torch import Tensor

from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.interface import FrameOperator

#: With these three values, the error of the interpolated echo is −22 to −44 dB.
_SAMPLES_PER_HALF_CYCLE = 1.15  # of carrier phase, over the velocity range
_EXTRA_SAMPLE_COUNT = 2
_END_INSET = 0.6  # the outer samples lie this, over the sample count, inside the range
_TABLE_SIZE = 129  # velocities at which the interpolation weights are tabulated
_TABLE_STEPS_PER_UNIT = (_TABLE_SIZE - 1) / 2  # of normalised velocity
_RIDGE = 1e-5  # added to the diagonal of the samples' Gram matrix


class VelocityBasis:
    """The velocity samples, and the weights that interpolate between them.

    A normalised velocity runs from −1 to 1. At 1, the last transmit's echo is `largest_shift_s`
    late.
    """

    def __init__(self, encoding: Encoding, band: Band, largest_shift_s: float) -> None:
        self.encoding = encoding
        self.bins = band.bins
        device = encoding.kernels.device
        transmit_times = torch.from_numpy(encoding.acquisition.normalised_transmit_times)
        # (bin, transmit), at a normalised velocity of one.
        phase_rad = 2 * math.pi * largest_shift_s * band.frequencies_hz[:, None] * transmit_times
        power = (band.pulse_spectrum.cpu().double() ** 2)[:, None].expand_as(phase_rad)
        power = (power / power.sum()).flatten()
        #: The largest phase shift of the carrier at a normalised velocity of one.
        self.max_phase_rad = 2 * math.pi * largest_shift_s * abs(band.centre_hz)
        #: The mean square phase shift at that velocity, weighted by the pulse's power.
        self.mean_square_phase_rad2 = float(power @ phase_rad.flatten() ** 2)

        sample_count = round(_SAMPLES_PER_HALF_CYCLE * 2 * self.max_phase_rad / math.pi)
        sample_count += _EXTRA_SAMPLE_COUNT
        max_sample_velocity = 1 - _END_INSET / sample_count
        sample_phasors = _compute_shift_phasors(phase_rad, max_sample_velocity, sample_count)
        table_phasors = _compute_shift_phasors(phase_rad, 1, _TABLE_SIZE)
        projection = sample_phasors.conj() * power
        gram = projection @ sample_phasors.T + _RIDGE * torch.eye(sample_count)
        weight_table = torch.linalg.solve(gram, projection @ table_phasors.T)
        self._weight_table = weight_table.to(device, torch.cfloat)  # (velocity sample, table entry)
        sample_phasors = sample_phasors.view(sample_count, *phase_rad.shape, 1)
        #: (velocity sample, bin, transmit, 1).
        self.shift_phasors = sample_phasors.to(device, torch.cfloat)

    def compute_interpolation_weights(self, normalised_velocity: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights and their derivatives by velocity, each (velocity sample, ...)."""
        position = (normalised_velocity.nan_to_num().clamp(-1, 1) + 1) * _TABLE_STEPS_PER_UNIT
        lower_index = position.long().clamp(max=_TABLE_SIZE - 2)
        lower_weights = self._weight_table[:, lower_index]
        increments = self._weight_table.diff()[:, lower_index]
        weights = lower_weights + increments * (position - lower_index)
        return weights, increments * _TABLE_STEPS_PER_UNIT

    def compute_adjoint_per_velocity(self, frame_operator: FrameOperator, frames: Tensor) -> Tensor:
        """Return (batch, velocity sample, row, column): the adjoint for each uniform velocity."""
        fourier = self.encoding.fourier
        spectra = fourier.compute_spectrum(frames, self.bins)[:, None] * self.shift_phasors.conj()
        compensated = fourier.compute_signal(spectra.flatten(0, 1), frames.shape[-2], self.bins)
        return frame_operator.adjoint(compensated).unflatten(0, (len(frames), -1))


class MovingFrameOperator:
    """A `FrameOperator` for a moving scene. Its images show the middle of the sequence.

    Args:
        frame_operator: HG for a static scene.
        velocity_basis: Defines the unit of velocity.
        normalised_velocity: (row, column), from −1 to 1.
    """

    def __init__(
        self,
        frame_operator: FrameOperator,
        velocity_basis: VelocityBasis,
        normalised_velocity: Tensor,
    ) -> None:
        self.normalised_velocity = normalised_velocity
        self._static_operator = frame_operator
        self._basis = velocity_basis
        self._weights, self._weight_derivatives = velocity_basis.compute_interpolation_weights(
            normalised_velocity
        )

    def forward(self, images: Tensor) -> Tensor:
        """Return the frames of `images` (batch, row, column)."""
        fourier = self._basis.encoding.fourier
        bins = self._basis.bins
        frames = self._static_operator.forward((images[:, None] * self._weights).flatten(0, 1))
        spectra = fourier.compute_spectrum(frames, bins).unflatten(0, (len(images), -1))
        shifted_spectra = (spectra * self._basis.shift_phasors).sum(dim=1)
        return fourier.compute_signal(shifted_spectra, frames.shape[-2], bins)

    def adjoint(self, frames: Tensor) -> Tensor:
        """Return the adjoint of `forward`, as (batch, row, column)."""
        return self._compute_weighted_adjoint(frames, self._weights)

    def compute_derivative_adjoint(self, frames: Tensor) -> Tensor:
        """Return the adjoint of the derivative of `forward` by each pixel's normalised velocity."""
        return self._compute_weighted_adjoint(frames, self._weight_derivatives)

    def _compute_weighted_adjoint(self, frames: Tensor, weights: Tensor) -> Tensor:
        images = self._basis.compute_adjoint_per_velocity(self._static_operator, frames)
        return (images * weights.conj()).sum(dim=1)


def _compute_shift_phasors(phase_rad: Tensor, max_velocity: float, velocity_count: int) -> Tensor:
    """Return (velocity, bin and transmit), for evenly spaced velocities within ±`max_velocity`."""
    velocities = torch.linspace(-max_velocity, max_velocity, velocity_count).double()
    return torch.exp(-1j * velocities[:, None] * phase_rad.flatten())
