"""Scattering computed for every pair of elements. It is exact, and slow for large arrays."""

import math

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.geometry import compute_carrier_phasor
from dbrefocus.engine.operators.ray.paths import BasebandSampling, Paths
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.runtime.workspace import Workspace, make_cache_sized_slices
from dbrefocus.kernels import Kernels
from dbrefocus.kernels.table import TravelTable, build_pair_indices


class PairwiseOperator:
    """Maps images (batch, row, column) to spectra (batch, pair, band bin), and back.

    A pixel reaches pair (t, r) at τ_t + τ_r, with the carrier's phase and both paths' amplitudes.
    The mirrored half of an image goes through the kernels as a second image, at little extra cost.
    Spectra are scaled by `gain` (band bin,), and timed from the start of the multistatic window.
    """

    def __init__(
        self, kernels: Kernels, paths: Paths, sampling: BasebandSampling, gain: Tensor
    ) -> None:
        band = sampling.band
        bin_width_hz = sampling.bin_width_hz
        speed_m_s = sampling.acquisition.sound_speed_m_s
        device = kernels.device
        self._kernels = kernels
        self._image_shape = paths.shape
        self._pixel_indices = paths.pixel_indices
        self._has_mirrored_half = len(paths.pixel_indices) == 2

        element_count = len(paths.amplitude)
        first, second = torch.triu_indices(element_count, element_count, device=device)
        self._mirrored_pairs = build_pair_indices(element_count, device).flip(0, 1)[first, second]
        self._trace_length = band.compute_trace_length(bin_width_hz)
        check_memory("the traces", 48 * len(first) * self._trace_length)
        check_memory("the table of paths", 40 * paths.amplitude.numel())
        self._workspace = Workspace(device)

        # The traces are baseband, and start at `sampling.start_s`.
        delay_s = paths.distance_m / speed_m_s - sampling.start_s / 2
        delay_samples = delay_s.mul_(self._trace_length * bin_width_hz)
        wavelength_m = speed_m_s / band.centre_hz
        weight = compute_carrier_phasor(paths.distance_m, wavelength_m, paths.amplitude)
        self._table = TravelTable.from_delays(delay_samples, weight)

        bin_offsets = torch.arange(len(band.bins), dtype=torch.float64) - band.centre_index
        shift_cycles = (
            band.frequencies_hz * sampling.window_start_s
            - bin_offsets * bin_width_hz * sampling.start_s
        )
        droop = torch.sinc(bin_offsets / self._trace_length) ** 2  # of linear interpolation
        correction = torch.exp(2j * math.pi * shift_cycles) / droop
        self._filter = gain * correction.to(device, torch.cfloat)
        self._trace_bins = (bin_offsets.long() % self._trace_length).to(device)

    def forward(self, images: Tensor) -> Tensor:
        """Return the spectra (batch, pair, band bin) of `images`."""
        halves = images.flatten(1)[:, self._pixel_indices] * (self._pixel_indices >= 0)
        traces = self._get_trace_buffer(len(images))
        self._kernels.scatter(self._table, halves.flatten(0, 1), traces.flatten(0, 1))
        spectra = images.new_empty(len(images), self._table.n_traces, len(self._trace_bins))
        for pairs in self._make_pair_slices(traces):
            summed = traces[:, 0, pairs]
            if self._has_mirrored_half:
                summed = summed + traces[:, 1].index_select(1, self._mirrored_pairs[pairs])
            spectra[:, pairs] = torch.fft.fft(summed)[..., self._trace_bins] * self._filter
        return spectra

    def adjoint(self, spectra: Tensor) -> Tensor:
        """Return the adjoint of `forward`, as (batch, row, column)."""
        halves = self._kernels.delay_and_sum(self._table, self._compute_traces(spectra))
        # The extra entry receives the pixels whose index is −1.
        images = halves.new_zeros(len(spectra), self._image_shape.numel() + 1)
        images[:, self._pixel_indices] = halves.unflatten(0, (len(spectra), -1))
        return images[:, :-1].unflatten(1, self._image_shape)

    def compute_adjoint_per_element(self, spectra: Tensor) -> Tensor:
        """Return (element, pixel): each element's contribution to the adjoint.

        `spectra` must be a batch of one, and the paths must have no mirrored half.
        """
        return self._kernels.sum_by_element(self._table, self._compute_traces(spectra))

    def _compute_traces(self, spectra: Tensor) -> Tensor:
        """Return (batch and half, pair, sample), as a view of the workspace."""
        traces = self._get_trace_buffer(len(spectra))
        for pairs in self._make_pair_slices(traces):
            padded = torch.zeros_like(traces[:, 0, pairs])
            padded[..., self._trace_bins] = spectra[:, pairs] * self._filter.conj()
            pair_traces = torch.fft.ifft(padded, norm="forward")
            traces[:, 0, pairs] = pair_traces
            if self._has_mirrored_half:
                traces[:, 1].index_copy_(1, self._mirrored_pairs[pairs], pair_traces)
        return traces.flatten(0, 1)

    def _get_trace_buffer(self, batch_size: int) -> Tensor:
        """Return the kernels' buffer (batch, half, pair, sample)."""
        half_count = len(self._pixel_indices)
        return self._workspace((batch_size, half_count, self._table.n_traces, self._trace_length))

    def _make_pair_slices(self, traces: Tensor) -> list[slice]:
        return make_cache_sized_slices(self._table.n_traces, traces[:, 0].nbytes, traces.device)
