"""`Slab`: the tables that every back end's `echo` and `echo_adjoint` kernels read."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE, TravelTable, count_pairs

#: Frequency bins are processed in blocks of this size, which fill two CPU vectors.
BIN_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Slab:
    """Patches of pixels, each with an interpolative decomposition of its element responses.

    A patch's pixels are scattered to one trace for each pair of its few *skeleton elements*. The
    traces are Fourier transformed, and the bins from `-centre_bin` upwards are scaled by
    `bin_gains`. An element's response is then a real linear combination of the skeleton elements'
    responses, times a delay phasor. The mirrored half of an image reuses only `travel_table`.

    Images are (batch, pixel). With transmit weights (half and patch, skeleton element, transmit,
    bin), echoes are (batch, receiver, transmit, bin). Without, they are (batch, element pair, bin).
    """

    #: Delays and weights to the skeleton elements. Its `first_sample` is zero.
    travel_table: TravelTable
    #: int64 (half, patch, pixel): unique indices into an image, or −1 for padding.
    pixel_indices: Tensor
    #: int32 (patch,), in whole groups. Further columns of `interpolation_matrix` are zero.
    n_skeleton_elements: Tensor
    #: The samples in a trace, which is also the FFT length.
    trace_length: int
    #: The index in `bin_gains` of the traces' zero frequency.
    centre_bin: int
    #: complex64 (bin,).
    bin_gains: Tensor
    n_elements: int
    #: float32 (half and patch, element, skeleton element). Here and in the phasors, the element
    #: axis is padded to whole groups.
    interpolation_matrix: Tensor
    #: complex64 (half and patch, element, bin within a block).
    fine_phasors: Tensor
    #: complex64 (half and patch, element, bin block). A delay phasor is coarse times fine.
    coarse_phasors: Tensor
    #: int32 (half and patch, 2): the start and stop, in whole groups, of the nonzero rows of
    #: `interpolation_matrix`.
    active_element_range: Tensor
    #: The pixels in a whole image.
    image_size: int

    def __post_init__(self) -> None:
        table = self.travel_table
        n_halves, n_patches, _ = self.pixel_indices.shape
        if table.first_sample or not 0 <= self.centre_bin < self.n_bins <= self.trace_length:
            raise ValueError(
                "expected first_sample == 0 and 0 <= centre_bin < n_bins <= trace_length, got "
                f"first_sample={table.first_sample}, centre_bin={self.centre_bin}, "
                f"n_bins={self.n_bins}, trace_length={self.trace_length}"
            )
        if table.delay_bound_samples >= self.trace_length or self.n_bins % BIN_BLOCK_SIZE:
            raise ValueError(
                f"expected delay_bound_samples < trace_length and n_bins % {BIN_BLOCK_SIZE} == 0, "
                f"got delay_bound_samples={table.delay_bound_samples}, "
                f"trace_length={self.trace_length}, n_bins={self.n_bins}"
            )
        n_padded_elements = self.n_elements + -self.n_elements % ELEMENT_GROUP_SIZE
        leading_shape = n_halves * n_patches, n_padded_elements
        index_shape = n_halves, *table.delay.shape[::2]
        matrix_shape = *leading_shape, table.delay.shape[1] * ELEMENT_GROUP_SIZE
        coarse_shape = *leading_shape, self.n_bins // BIN_BLOCK_SIZE
        self._check_tensor("pixel_indices", self.pixel_indices, index_shape, torch.int64)
        self._check_tensor(
            "interpolation_matrix", self.interpolation_matrix, matrix_shape, torch.float32
        )
        self._check_tensor("fine_phasors", self.fine_phasors, (*leading_shape, BIN_BLOCK_SIZE))
        self._check_tensor("coarse_phasors", self.coarse_phasors, coarse_shape)

    @property
    def n_bins(self) -> int:
        return len(self.bin_gains)

    def compute_delay_phasors(self, rows: slice = slice(None)) -> Tensor:
        """Return the delay phasors (half and patch, element, bin), for `rows` of the first axis."""
        coarse = self.coarse_phasors[rows, : self.n_elements]
        fine = self.fine_phasors[rows, : self.n_elements]
        return (coarse[..., None] * fine[:, :, None]).flatten(2)

    @cached_property
    def trace_bins(self) -> Tensor:
        """The index of each of the slab's bins in the FFT of a trace."""
        bins = torch.arange(self.n_bins, device=self.bin_gains.device)
        return (bins - self.centre_bin) % self.trace_length

    def get_echo_shape(self, weights: Tensor | None) -> tuple[int, ...]:
        """Return the shape of one image's echoes under the transmit `weights`."""
        if weights is None:
            return count_pairs(self.n_elements), self.n_bins
        return self.n_elements, weights.shape[2], self.n_bins

    def check_operands(
        self, weights: Tensor | None, images: Tensor, echoes: Tensor | None = None
    ) -> None:
        """Raise `ValueError` for operands that a kernel would read or write out of bounds."""
        self._check_tensor("images", images, (len(images), self.image_size))
        if weights is not None:
            shape = *self.interpolation_matrix.shape[::2], weights.shape[2], self.n_bins
            self._check_tensor("weights", weights, shape)
        if echoes is not None:
            self._check_tensor("echoes", echoes, (len(images), *self.get_echo_shape(weights)))

    def _check_tensor(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = torch.cfloat
    ) -> None:
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {shape}")
        device = self.bin_gains.device
        has_dense_layout = tensor.is_contiguous() and not tensor.is_conj()
        if tensor.dtype != dtype or tensor.device != device or not has_dense_layout:
            raise ValueError(
                f"{name} must be contiguous {dtype} on {device} with no lazy conjugation, got "
                f"{tensor.dtype} on {tensor.device}, strides={tensor.stride()}, "
                f"is_conj={tensor.is_conj()}"
            )
