"""The GPU kernels `echo` and `echo_adjoint`.

Each stage is one launch: gathering pixels, scattering, cuFFT, transmit encoding and interpolation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dbrefocus.kernels.slab import Slab
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE, TravelTable

THREADS_PER_BLOCK = 256


@dataclass(frozen=True)
class CudaSlabKernels:
    """The slab kernels, composed from a launcher and the `TravelTable` kernels.

    `skeleton_spectra` is (batch, half and patch, skeleton element, column, bin). A column is a
    transmit, or a transmit element if there are no weights.
    """

    _launch_kernel: Callable[..., None]
    _scatter: Callable[[TravelTable, Tensor, Tensor], Tensor]
    _delay_and_sum: Callable[[TravelTable, Tensor], Tensor]

    def echo(self, slab: Slab, weights: Tensor | None, images: Tensor) -> Tensor:
        """Return the echo spectra of `images` at the elements. See `Slab` for the shapes."""
        slab.check_operands(weights, images)
        table = slab.travel_table
        skeleton_spectra = _allocate_skeleton_spectra(slab, weights, images)
        pixel_values = images.new_empty(len(images) * len(slab.pixel_indices), table.n_pixels)
        self._launch_pixel_copy("gather_pixels", slab, images, pixel_values)
        traces = pixel_values.new_empty(len(pixel_values), table.n_traces, slab.trace_length)
        pair_spectra = torch.fft.fft(self._scatter(table, pixel_values, traces))
        self._launch_encoding(
            "encode_transmits",
            slab,
            weights,
            pair_spectra,
            skeleton_spectra,
            n_bins=slab.n_bins,
            grid_y=skeleton_spectra.shape[3],
        )
        echoes = images.new_empty(len(images), *slab.get_echo_shape(weights))
        self._launch_interpolation(
            "interpolate_to_elements",
            slab,
            weights,
            skeleton_spectra,
            echoes,
            n_output_rows=slab.interpolation_matrix.shape[1],
            grid_z=len(images),
        )
        return echoes

    def echo_adjoint(
        self, slab: Slab, weights: Tensor | None, echoes: Tensor, images: Tensor
    ) -> Tensor:
        """Write the adjoint of `echo` over the slab's pixels of `images`, and return `images`."""
        slab.check_operands(weights, images, echoes)
        table = slab.travel_table
        skeleton_spectra = _allocate_skeleton_spectra(slab, weights, images)
        batch_size, n_patches, n_skeleton_elements = skeleton_spectra.shape[:3]
        self._launch_interpolation(
            "interpolate_to_elements_adjoint",
            slab,
            weights,
            skeleton_spectra,
            echoes,
            n_output_rows=n_skeleton_elements,
            grid_z=batch_size * n_patches,
        )
        n_halves = len(slab.pixel_indices)
        pair_spectra = echoes.new_empty(batch_size * n_halves, table.n_traces, slab.trace_length)
        self._launch_encoding(
            "encode_transmits_adjoint",
            slab,
            weights,
            pair_spectra,
            skeleton_spectra,
            n_bins=slab.trace_length,
            grid_y=n_skeleton_elements // ELEMENT_GROUP_SIZE,
        )
        pixel_values = self._delay_and_sum(table, torch.fft.ifft(pair_spectra, norm="forward"))
        self._launch_pixel_copy("gather_pixels_adjoint", slab, images, pixel_values)
        return images

    def _launch_pixel_copy(
        self, name: str, slab: Slab, images: Tensor, pixel_values: Tensor
    ) -> None:
        n_pixels = slab.pixel_indices.numel()
        grid = math.ceil(n_pixels / THREADS_PER_BLOCK), len(images)
        operands = slab.pixel_indices, images, pixel_values, n_pixels, slab.image_size
        self._launch_kernel(name, grid, THREADS_PER_BLOCK, 0, operands)

    def _launch_encoding(
        self,
        name: str,
        slab: Slab,
        weights: Tensor | None,
        pair_spectra: Tensor,
        skeleton_spectra: Tensor,
        n_bins: int,
        grid_y: int,
    ) -> None:
        """Launch a kernel of transmit_encoding.cu, which writes `n_bins` of each spectrum."""
        if weights is None:  # each element is then a transmit
            coefficients = slab.interpolation_matrix[:, : slab.n_elements].mT[..., None]
            weights = (coefficients * slab.compute_delay_phasors()[:, None]).contiguous()
        batch_size, n_patches, n_skeleton_elements = skeleton_spectra.shape[:3]
        grid_x = math.ceil(n_skeleton_elements * n_bins / THREADS_PER_BLOCK)
        grid = grid_x, grid_y, batch_size * n_patches
        sizes = *weights.shape, -slab.centre_bin, slab.trace_length
        operands = weights, pair_spectra, skeleton_spectra, *sizes
        self._launch_kernel(name, grid, THREADS_PER_BLOCK, 0, operands)

    def _launch_interpolation(
        self,
        name: str,
        slab: Slab,
        weights: Tensor | None,
        skeleton_spectra: Tensor,
        echoes: Tensor,
        n_output_rows: int,
        grid_z: int,
    ) -> None:
        """Launch a kernel of interpolation.cu, which writes `n_output_rows` (skeleton) elements."""
        grid_x = math.ceil(skeleton_spectra.shape[3] * slab.n_bins / THREADS_PER_BLOCK)
        grid = grid_x, n_output_rows // ELEMENT_GROUP_SIZE, grid_z
        tables = (
            slab.interpolation_matrix,
            slab.fine_phasors,
            slab.coarse_phasors,
            slab.active_element_range,
            slab.bin_gains,
        )
        is_multistatic = int(weights is None)
        sizes = *skeleton_spectra.shape[1:], slab.n_elements
        operands = *tables, skeleton_spectra, echoes, *sizes, is_multistatic
        self._launch_kernel(name, grid, THREADS_PER_BLOCK, 0, operands)


def _allocate_skeleton_spectra(slab: Slab, weights: Tensor | None, images: Tensor) -> Tensor:
    n_patches, _, n_skeleton_elements = slab.interpolation_matrix.shape
    n_columns = slab.n_elements if weights is None else weights.shape[2]
    return images.new_empty(len(images), n_patches, n_skeleton_elements, n_columns, slab.n_bins)
