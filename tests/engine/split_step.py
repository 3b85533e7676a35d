"""A small, dense split-step operator. It shares no code with the ray operator.

It shows that another model of propagation plugs into the wave method, and takes the medium as the
state of each frame. It suits flat arrays of a few elements.
"""

import math
from copy import copy

import numpy as np
import torch
from torch.nn.functional import grid_sample

from dbrefocus.engine.operators.interface import PixelGrid, ScatteringOperator
from dbrefocus.engine.operators.medium import MediumState

COLUMN_COUNT = 96
MAX_SINE = 0.9  # steeper waves are dropped


class Marcher:
    """Marches each element's field down through a slowness map, at each frequency."""

    def __init__(self, acquisition, calibration, frequencies_hz, device):
        speed_m_s, element_x_m = calibration.sound_speed_m_s, acquisition.element_positions_m[:, 0]
        self.cell_m = cell_m = float(np.diff(element_x_m).mean()) / 2
        end_s = acquisition.n_samples / acquisition.sampling_frequency_hz
        row_count = math.ceil(end_s * speed_m_s / 2 / cell_m)
        x_m = (torch.arange(COLUMN_COUNT, dtype=torch.float64) - COLUMN_COUNT // 2) * cell_m
        z_m = (torch.arange(row_count, dtype=torch.float64) + 1) * cell_m
        z_m, x_m = torch.meshgrid(z_m, x_m, indexing="ij")
        self.positions_m = torch.stack([x_m, 0 * x_m, z_m], dim=2).to(device)

        wavenumbers = 2 * math.pi * frequencies_hz[:, None, None] / speed_m_s
        lateral = 2 * math.pi * torch.fft.fftfreq(COLUMN_COUNT, cell_m, dtype=torch.float64)
        axial = (wavenumbers**2 - lateral**2).clamp(min=0).sqrt()
        directivity = torch.sinc(lateral * acquisition.effective_width_m / (2 * math.pi))
        offsets_m = torch.from_numpy(element_x_m)[:, None] - x_m[0, 0]
        sources = directivity * torch.exp(-1j * lateral * offsets_m)
        sources = sources * (lateral.abs() < MAX_SINE * wavenumbers)
        self._sources = sources.to(device, torch.cfloat)
        self._advance = torch.exp(-1j * axial * cell_m).to(device, torch.cfloat)
        self._screen_rad = (wavenumbers * cell_m).to(device, torch.float32)
        edge = (x_m[0].abs() / x_m.max() - 0.7).clamp(min=0) / 0.3
        self._absorption = torch.exp(-0.3 * edge**2).to(device, torch.float32)
        width_m, depth_m = np.maximum(calibration.slowness_size_m, cell_m)
        coordinates = torch.stack([2 * x_m / width_m, 2 * z_m / depth_m - 1], dim=2)
        self._map_coordinates = coordinates[None].to(device, torch.float32)

    def march_fields(self, medium):
        """Return (frequency, element, pixel)."""
        slowness = grid_sample(
            medium.slowness[None, None], self._map_coordinates, align_corners=False
        )
        spectrum, rows = self._sources, []
        for row_slowness in slowness[0, 0]:
            screen = torch.exp(-1j * self._screen_rad * row_slowness) * self._absorption
            rows.append(torch.fft.ifft(spectrum * self._advance) * screen)
            spectrum = torch.fft.fft(rows[-1])
        return torch.stack(rows, dim=2).flatten(2)


class SplitStepOperator(ScatteringOperator):
    """For ideal elements, and a record that starts at time zero."""

    accepts_medium = True

    def __init__(self, encoding, band, calibration):
        super().__init__(encoding, band, calibration)
        acquisition, device = encoding.acquisition, encoding.kernels.device
        self._marcher = Marcher(acquisition, calibration, band.frequencies_hz, device)
        self._fields = self._marcher.march_fields(MediumState.from_calibration(calibration, device))
        self._matrix, self._pulse = encoding.matrix[band.bins], band.pulse_spectrum[:, None, None]

        positions_m = self._marcher.positions_m
        shape, range_m = positions_m.shape[:2], positions_m.norm(dim=2)
        receive = self._fields.abs().square().sum(dim=1) * self._pulse[:, 0] ** 2
        transmit = (self._matrix @ self._fields).abs().square().sum(dim=1)
        self._frame_energy = (receive * transmit).sum(dim=0).view(shape)
        samples = 2 * range_m / calibration.sound_speed_m_s * acquisition.sampling_frequency_hz
        cosine = (positions_m[..., 2] / range_m).float()
        mask = (cosine > 0.5) & (samples < acquisition.n_samples)
        self.grid = PixelGrid(
            positions_m=positions_m,
            field_of_view_mask=mask,
            obliquity_cosine=cosine * mask,
            echo_energy=receive.square().sum(dim=0).view(shape) * mask,
            receive_energy=receive.sum(dim=0).view(shape) * mask,
            echo_sample_indices=samples.long().clamp(max=acquisition.n_samples - 1),
            transmit_uniformity=torch.ones((), device=device),
        )

    def with_medium(self, medium):
        operator = copy(self)
        operator._fields = self._marcher.march_fields(medium)
        return operator

    def scatter(self, images):
        return self._scatter_from(self._fields, images)

    def scatter_adjoint(self, spectra):
        return self._focus_on(self._fields, spectra)

    def forward(self, images):
        spectra = self._scatter_from(self._matrix @ self._fields, images)
        sample_count = self.encoding.acquisition.n_samples
        return self.encoding.fourier.compute_signal(spectra, sample_count, self.band.bins)

    def adjoint(self, frames):
        spectra = self.encoding.fourier.compute_spectrum(frames, self.band.bins)
        return self._focus_on(self._matrix @ self._fields, spectra)

    def compute_normal_diagonal(self, variance_by_depth):
        energy = self._frame_energy * self.grid.field_of_view_mask
        return energy / self.grid.sample_at_echo_times(variance_by_depth)

    def compute_element_intensities(self, pixel_indices):
        return self._fields.abs().square().sum(dim=0).cpu()[:, pixel_indices]

    @classmethod
    def create_beamformer(cls, multistatic, grid, calibration, options, kernels):
        return SplitStepBeamformer(multistatic, grid, calibration, kernels.device)

    def _scatter_from(self, incident_fields, images):
        sources = (
            incident_fields * (images * self.grid.field_of_view_mask).flatten(1)[:, None, None]
        )
        return sources @ self._fields.mT * self._pulse

    def _focus_on(self, incident_fields, spectra):
        received = (spectra * self._pulse) @ self._fields.conj()
        images = (received * incident_fields.conj()).sum(dim=(1, 2)).unflatten(1, self.grid.shape)
        return images * self.grid.field_of_view_mask


class SplitStepBeamformer:
    """For IQ data. Each pixel of the display takes the nearest pixel of the marcher."""

    def __init__(self, multistatic, grid, calibration, device):
        offsets_hz = torch.fft.fftfreq(multistatic.n_samples, dtype=torch.float64)
        offsets_hz *= multistatic.sampling_frequency_hz
        self.frequencies_hz = multistatic.demodulation_frequency_hz + offsets_hz
        self._marcher = marcher = Marcher(multistatic, calibration, self.frequencies_hz, device)
        self._medium = MediumState.from_calibration(calibration, device)
        rows = (grid.z_m / marcher.cell_m - 1).round().long()
        columns = (grid.x_m / marcher.cell_m).round().long() + COLUMN_COUNT // 2
        self._pixel_indices = (rows[:, None] * COLUMN_COUNT + columns).to(device)

    def compute_pair_spectra(self, frames):
        return torch.fft.fft(frames, dim=2).transpose(2, 3).flatten(1, 2)

    def form_images(self, spectra, medium):
        fields = self._marcher.march_fields(medium or self._medium)
        fields = fields.index_select(2, self._pixel_indices.flatten()).conj()
        pairs = spectra.mT.unflatten(2, (fields.shape[1], -1))
        return (pairs @ fields * fields).sum(dim=(1, 2)).unflatten(1, self._pixel_indices.shape)
