"""Scattering through patches: the slabs' echoes, summed on one time axis, and the adjoint."""

import math
from collections.abc import Callable, Iterable
from copy import copy
from functools import partial
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.operators.ray.patches.partition import Partition
from dbrefocus.engine.operators.ray.patches.skeleton import fit_slab
from dbrefocus.engine.operators.ray.paths import BasebandSampling, Paths
from dbrefocus.engine.runtime.graphs import run_on_parallel_streams
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.runtime.workspace import Workspace, make_cache_sized_slices
from dbrefocus.kernels import Kernels
from dbrefocus.kernels.slab import Slab
from dbrefocus.kernels.table import count_pairs


class PatchOperator:
    """Maps images (batch, row, column) to spectra (batch, trace, band bin), and back.

    A trace is a pair of elements or, after `apply_transmit_encoding`, a receiver and a transmit.
    Spectra are timed from the first sample of the multistatic window.

    Args:
        kernels: The back end.
        paths: The one-way paths to fit.
        sampling: The time axis on which the slabs are summed.
        partition: The slabs and patches of `paths`.
        tolerance: The fraction of a one-way path's power that the fit may miss.
        gain: (band bin,): a factor on the spectra.
    """

    def __init__(
        self,
        kernels: Kernels,
        paths: Paths,
        sampling: BasebandSampling,
        partition: Partition,
        tolerance: float,
        gain: Tensor,
    ) -> None:
        self._kernels = kernels
        self._sampling = sampling
        self._image_shape = paths.shape
        self.slabs: list[Slab] = []
        self._start_samples: list[int] = []
        for patches in partition.slabs:
            fit = fit_slab(paths, sampling, patches, tolerance)
            if fit is not None:
                slab, start_sample = fit
                self.slabs.append(slab)
                self._start_samples.append(start_sample)
        self._transmit_weights: list[Tensor | None] = [None] * len(self.slabs)
        self._trace_count = count_pairs(sampling.acquisition.n_elements)
        lead_s = sampling.window_start_s - sampling.start_s
        lead_phasors = torch.exp(2j * math.pi * sampling.band.frequencies_hz * lead_s)
        self._gain = gain * lead_phasors.to(kernels.device, torch.cfloat)
        self._workspace = Workspace(kernels.device)

    def apply_transmit_encoding(
        self, compute_encoding_matrix: Callable[[Tensor], Tensor], n_transmits: int
    ) -> Self:
        """Return a copy whose traces are (receiver, transmit). It shares the slabs.

        `compute_encoding_matrix` maps any frequencies in Hz to (frequency, transmit, element).
        """
        weights_per_transmit = sum(
            slab.interpolation_matrix[:, 0].numel() * slab.n_bins for slab in self.slabs
        )
        check_memory("the table of transmit weights", 12 * weights_per_transmit * n_transmits)
        encoded = copy(self)
        encoded._trace_count = self._sampling.acquisition.n_elements * n_transmits
        encoded._transmit_weights = []
        for slab in self.slabs:
            matrix = compute_encoding_matrix(self._sampling.compute_frequencies_hz(slab.n_bins))
            encoded._transmit_weights.append(_compute_transmit_weights(slab, matrix))
        return encoded

    def forward(self, images: Tensor) -> Tensor:
        """Return the spectra (batch, trace, band bin) of `images`."""
        sampling = self._sampling
        flat_images = images.flatten(1).resolve_conj().contiguous()
        row_count = len(images) * self._trace_count
        traces = self._workspace((row_count, sampling.length)).zero_()

        def compute_slab_spectra(slab: Slab, weights: Tensor | None, start_sample: int) -> Tensor:
            return self._kernels.echo(slab, weights, flat_images).view(row_count, -1)

        results = zip(
            self.slabs, self._start_samples, self._map_slabs(compute_slab_spectra), strict=True
        )
        for slab, start_sample, slab_spectra in results:
            trace_samples, slab_samples = _compute_overlap(slab, start_sample, sampling)
            for rows in _make_row_slices(slab_spectra):
                traces[rows, trace_samples].add_(
                    torch.fft.ifft(slab_spectra[rows])[:, slab_samples]
                )
        spectra = traces.new_empty(row_count, len(self._gain))
        for rows in _make_row_slices(traces):
            torch.mul(
                torch.fft.fft(traces[rows])[:, sampling.band_slice], self._gain, out=spectra[rows]
            )
        return spectra.unflatten(0, (len(images), -1))

    def adjoint(self, spectra: Tensor) -> Tensor:
        """Return the adjoint of `forward`, as (batch, row, column)."""
        sampling = self._sampling
        batch_size = len(spectra)
        flat_spectra = spectra.flatten(0, 1)
        traces = self._workspace((len(flat_spectra), sampling.length))
        for rows in _make_row_slices(traces):
            band_output = traces[rows].zero_()[:, sampling.band_slice]
            torch.mul(flat_spectra[rows], self._gain.conj(), out=band_output)
            traces[rows] = torch.fft.ifft(traces[rows], norm="forward")
        images = spectra.new_zeros(batch_size, self._image_shape.numel())

        def write_slab_pixels(slab: Slab, weights: Tensor | None, start_sample: int) -> Tensor:
            trace_samples, slab_samples = _compute_overlap(slab, start_sample, sampling)
            slab_spectra = traces.new_empty(len(traces), slab.n_bins)
            for rows in _make_row_slices(slab_spectra):
                overlap_output = slab_spectra[rows].zero_()[:, slab_samples]
                torch.mul(traces[rows, trace_samples], 1 / slab.n_bins, out=overlap_output)
                slab_spectra[rows] = torch.fft.fft(slab_spectra[rows])
            slab_spectra = slab_spectra.view(batch_size, *slab.get_echo_shape(weights))
            return self._kernels.echo_adjoint(slab, weights, slab_spectra, images)

        for _ in self._map_slabs(write_slab_pixels):  # iteration runs the tasks on the CPU
            pass
        return images.unflatten(1, self._image_shape)

    def _map_slabs(
        self, function: Callable[[Slab, Tensor | None, int], Tensor]
    ) -> Iterable[Tensor]:
        """Return `function(slab, transmit weights, start sample)` for each slab.

        A GPU runs the slabs on parallel streams. A CPU runs them lazily, so that each result is
        consumed while it is in the cache.
        """
        arguments = zip(self.slabs, self._transmit_weights, self._start_samples, strict=True)
        tasks = [partial(function, *slab_arguments) for slab_arguments in arguments]
        device = self._kernels.device
        if device.type == "cuda":
            return run_on_parallel_streams(device, tasks)
        return (task() for task in tasks)


def _make_row_slices(matrix: Tensor) -> list[slice]:
    return make_cache_sized_slices(len(matrix), matrix.nbytes, matrix.device)


def _compute_overlap(
    slab: Slab, start_sample: int, sampling: BasebandSampling
) -> tuple[slice, slice]:
    """Return the samples that both cover, as a slice of `sampling` and as a slice of `slab`."""
    start = max(start_sample, 0)
    stop = min(start_sample + slab.n_bins, sampling.length)
    return slice(start, stop), slice(start - start_sample, stop - start_sample)


def _compute_transmit_weights(slab: Slab, encoding_matrix: Tensor) -> Tensor:
    """Return (half and patch, skeleton element, transmit, bin): the encoding on the skeleton.

    `encoding_matrix` is (bin, transmit, element).
    """
    matrix = encoding_matrix.to(slab.bin_gains).permute(2, 1, 0).contiguous()
    element_count, transmit_count, bin_count = matrix.shape
    row_count, _, skeleton_count = slab.interpolation_matrix.shape
    weights = matrix.new_empty(row_count, skeleton_count, transmit_count, bin_count)
    for rows in make_cache_sized_slices(row_count, row_count * matrix.nbytes, matrix.device):
        delayed_matrix = slab.compute_delay_phasors(rows)[:, :, None] * matrix
        torch.bmm(
            slab.interpolation_matrix[rows, :element_count].mT,
            torch.view_as_real(delayed_matrix).flatten(2),
            out=torch.view_as_real(weights[rows]).flatten(2),
        )
    return weights
