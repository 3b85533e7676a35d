"""Transforms between multistatic data (sample, time, element, receiver) and network volumes.

`to_coefficients` is an orthonormal projection onto real volumes (sample, channel, a, b, c), so
white noise stays white, and `from_coefficients` is its adjoint. `append_position_channels` adds
channels that encode the position of each voxel.
"""

import math

import torch
from torch import Tensor

from dbrefocus.engine.flow.domain import Domain

#: Scales the quadratic focusing phase. It is below 1 because steering foreshortens the aperture;
#: this value is the best over a ±45° sector.
_FOCUSING_FACTOR = 0.86
_MIN_RANGE_WAVELENGTHS = 2.6


class PairLayout:
    """The paper's layout: I and Q channels over (transmit element, time, receiver)."""

    def to_coefficients(self, data: Tensor) -> Tensor:
        """Return `data` as a real volume (sample, 2, element, time, receiver)."""
        return torch.view_as_real(data).permute(0, 4, 2, 1, 3)

    def from_coefficients(self, volume: Tensor) -> Tensor:
        """Invert `to_coefficients`."""
        return torch.view_as_complex(volume.permute(0, 3, 2, 4, 1).contiguous())

    def append_position_channels(self, volume: Tensor) -> Tensor:
        """Return `volume` unchanged: this layout has no position channels."""
        return volume


class BeamLayout:
    """Beam space: data focused at each depth and steered, in both transmit and receive.

    Single scattering then lies near the diagonal where the two beams are equal. The channels are
    I and Q of the first `domain.beam_offsets` diagonals, each averaged with its reciprocal pair.
    `range_wavelengths` (time,) is the focal range at each time.
    """

    time_axis = 3

    def __init__(self, domain: Domain, range_wavelengths: Tensor, device: torch.device) -> None:
        assert domain.beam_offsets
        x, _, z = domain.probe.positions_wavelengths.T
        beam_count = len(x)
        ranges = range_wavelengths.double().clamp(min=_MIN_RANGE_WAVELENGTHS)[:, None]
        centre = (beam_count - 1) / 2
        beams = torch.arange(beam_count, dtype=torch.float64)
        # The last term and `_weights` centre the transform, so mirrored data give mirrored beams.
        phase_cycles = _FOCUSING_FACTOR * x**2 / (2 * ranges) - z + centre * beams / beam_count
        one_way = torch.exp(2j * math.pi * phase_cycles).to(device, torch.cfloat)
        self._focusing_phasors = one_way[:, :, None] * one_way[:, None]

        offsets = torch.arange(domain.beam_offsets)
        transmit_beams = beams.long()[:, None] - offsets // 2
        receive_beams = beams.long()[:, None] + (offsets + 1) // 2
        rows = transmit_beams % beam_count
        columns = receive_beams % beam_count
        self._indices = (rows * beam_count + columns).flatten().to(device)
        self._reciprocal_indices = (columns * beam_count + rows).flatten().to(device)
        beam_sums = (transmit_beams + receive_beams - 2 * centre).double()
        centring_phasors = torch.exp(2j * math.pi * centre / beam_count * beam_sums)
        pair_weights = torch.where(offsets > 0, 0.5**0.5, 0.5)
        self._weights = (centring_phasors * pair_weights).to(device, torch.cfloat)

        axial = 104 / (ranges + 26) - 1
        lateral = (beams - centre) / (0.2875 * beam_count)  # about unit variance
        channels = torch.broadcast_tensors(axial, lateral, lateral**2 - 1)
        self._position_channels = torch.stack(channels, dim=-1).to(device, torch.float32)

    def to_coefficients(self, data: Tensor) -> Tensor:
        """Project `data` onto a real volume (sample, 2·beam_offsets, 1, time, beam)."""
        beams = torch.fft.fft2(data * self._focusing_phasors, norm="ortho").flatten(2)
        diagonals = beams.index_select(2, self._indices)
        diagonals = diagonals + beams.index_select(2, self._reciprocal_indices)
        diagonals = diagonals.unflatten(2, self._weights.shape) * self._weights
        return torch.view_as_real(diagonals).flatten(3)[:, None].movedim(4, 1)

    def from_coefficients(self, volume: Tensor) -> Tensor:
        """Apply the adjoint of `to_coefficients`."""
        channels_last = volume[:, :, 0].movedim(1, 3)
        diagonals = torch.view_as_complex(channels_last.unflatten(3, (-1, 2)).contiguous())
        diagonals = (diagonals * self._weights.conj()).flatten(2)
        beams = diagonals.new_zeros(len(diagonals), *self._focusing_phasors.shape).flatten(2)
        beams.index_add_(2, self._indices, diagonals)
        beams.index_add_(2, self._reciprocal_indices, diagonals)
        beams = beams.unflatten(2, self._focusing_phasors.shape[1:])
        return torch.fft.ifft2(beams, norm="ortho") * self._focusing_phasors.conj()

    def append_position_channels(self, volume: Tensor) -> Tensor:
        """Return `volume` with three more channels: one for range and two for beam position."""
        positions = self._position_channels.expand(len(volume), 1, -1, -1, -1)
        return torch.cat([volume.movedim(1, 4), positions], dim=4).movedim(4, 1)


def build_layout(
    domain: Domain, range_wavelengths: Tensor, device: torch.device
) -> PairLayout | BeamLayout:
    """Return the layout that `domain` specifies, for times at `range_wavelengths` (time,)."""
    return BeamLayout(domain, range_wavelengths, device) if domain.beam_offsets else PairLayout()


def count_channels(domain: Domain) -> tuple[int, int]:
    """Return the input and output channel counts of a network for `domain`."""
    if not domain.beam_offsets:
        return 2, 2
    output_count = 2 * domain.beam_offsets
    return output_count + 3, output_count
