"""Operand preparation and launch grids of the CUDA kernels.

Nothing here needs a GPU: the launcher is a parameter, so tests can run the kernels on the CPU.
`reference.py` specifies each kernel's operands and result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import torch
from torch import Tensor

from dbrefocus.kernels import cholesky, transforms
from dbrefocus.kernels.cuda.slabs import THREADS_PER_BLOCK, CudaSlabKernels
from dbrefocus.kernels.descent import RELATIVE_RIDGE, check_descent_operands
from dbrefocus.kernels.table import TravelTable, count_pairs

#: One translation unit, in this order: later files use definitions from earlier ones.
_SOURCE_NAMES = (
    "complex",
    "scattering",
    "elements",
    "transmit_encoding",
    "interpolation",
    "descent",
    "smooth",
    "guidance",
    "pseudoinverse",
)
CUDA_SOURCE = "".join(
    files(__package__).joinpath(f"{name}.cu").read_text() for name in _SOURCE_NAMES
)

#: The most transmits whose residuals guidance.cu keeps in registers.
_MAX_GUIDANCE_TRANSMITS = 16
_GUIDANCE_THREADS_PER_BLOCK = 128
#: On an H100, pseudoinverse.cu is 6.5 times faster than torch at 16 rows, and half as fast at 80.
_MAX_PSEUDOINVERSE_ROWS = 32
#: The partial sums per thread in descent.cu, and the floats of a row that one thread processes.
_DESCENT_TERM_COUNT = 9
_DESCENT_FLOATS_PER_THREAD = 8
#: The maximum samples per trace in a thread block's shared memory. Three such blocks fill one
#: streaming multiprocessor of an H100.
_MAX_WINDOW_SAMPLES = 280
#: One complex64 sample of each of a thread block's 32 traces.
_WINDOW_BYTES_PER_SAMPLE = 256

#: Launches a kernel: (name, grid, threads per block, bytes of shared memory, operands).
type KernelLauncher = Callable[
    [str, tuple[int, ...], int, int, tuple[Tensor | int | float, ...]], None
]


@dataclass(frozen=True)
class CudaKernels:
    """The kernels that are written in CUDA C++, bound to a launcher."""

    launch_kernel: KernelLauncher
    #: The device's limit per thread block.
    max_shared_memory_bytes: int
    #: Handles more than `_MAX_GUIDANCE_TRANSMITS` transmits, and rejects invalid operands.
    fallback_guidance: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

    @property
    def kernel_providers(self) -> tuple[object, ...]:
        """The objects that together define every kernel except `matmul`."""
        slab_kernels = CudaSlabKernels(self.launch_kernel, self.scatter, self.delay_and_sum)
        return self, slab_kernels, transforms

    def guidance(self, h: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return Hᴴ(y − Hx) and each sample's ‖y − Hx‖."""
        n_bins, n_transmits, n_elements = h.shape
        n_receivers = x.shape[-1]
        expected_shapes = (n_bins, n_elements, n_receivers), (n_bins, n_transmits, n_receivers)
        shapes_match = (x.shape[1:], y.shape) == expected_shapes
        is_complex64 = h.dtype == x.dtype == y.dtype == torch.cfloat
        if n_transmits > _MAX_GUIDANCE_TRANSMITS or not (shapes_match and is_complex64):
            return self.fallback_guidance(h, x, y)
        out = x.new_empty(x.shape)
        energy = x.real.new_empty(len(x), n_bins * n_receivers)
        grid = math.ceil(energy.shape[1] / _GUIDANCE_THREADS_PER_BLOCK), len(x)
        operands = *map(_to_contiguous, (h, x, y)), out, energy, *h.shape, n_receivers
        self.launch_kernel("guidance", grid, _GUIDANCE_THREADS_PER_BLOCK, 0, operands)
        return out, energy.sum(dim=1).sqrt()

    def pseudoinverse(self, h: Tensor, damping: Tensor) -> Tensor:
        """Return (HᴴH + damping²·I)⁻¹Hᴴ for each frequency."""
        n_bins, n_rows, n_columns = h.shape
        if damping.shape != (n_bins,):
            raise ValueError(f"damping must have shape ({n_bins},), not {tuple(damping.shape)}")
        if n_rows > n_columns:
            return _to_contiguous(self.pseudoinverse(h.mH, damping).mH)
        if n_rows > _MAX_PSEUDOINVERSE_ROWS:
            return cholesky.pseudoinverse(h, damping)
        out = h.new_empty(n_bins, n_columns, n_rows, dtype=torch.cfloat)
        workspace_size = count_pairs(n_rows) + n_rows * n_columns
        workspace_bytes = torch.cdouble.itemsize * workspace_size
        fits_shared_memory = workspace_bytes <= self.max_shared_memory_bytes
        shared_bytes = workspace_bytes if fits_shared_memory else 0
        # An empty tensor has a null pointer, which makes the kernel use shared memory.
        global_size = 0 if fits_shared_memory else n_bins * workspace_size
        global_workspace = h.new_empty(global_size, dtype=torch.cdouble)
        inputs = _to_contiguous(h.to(out)), _to_contiguous(damping.float())
        operands = *inputs, out, global_workspace, n_rows, n_columns
        self.launch_kernel("pseudoinverse", (n_bins,), THREADS_PER_BLOCK, shared_bytes, operands)
        return out

    def smooth(self, values: Tensor, width: float) -> Tensor:
        """Return the Gaussian-weighted moving average of `values` along axis 1."""
        values = _to_contiguous(values.float())
        out = torch.empty_like(values)
        _, n_rows, n_columns = values.shape
        radius = int(2.5 * width) + 1
        grid = (math.ceil(out.numel() / THREADS_PER_BLOCK),)
        operands = values, out, out.numel(), n_rows, n_columns, radius, float(width)
        self.launch_kernel("smooth", grid, THREADS_PER_BLOCK, 0, operands)
        return out

    def descend(
        self,
        basis: Tensor,
        echoes: Tensor,
        weighted: Tensor,
        variance: Tensor,
        frame_weight: float,
        in_step: bool,
    ) -> None:
        """Take the optimal step in the span of `basis`, in place."""
        check_descent_operands(basis, echoes, weighted, variance)
        rows = basis, echoes, weighted
        sizes = basis.shape[2], echoes.shape[2]
        grid = math.ceil(max(sizes) / _DESCENT_FLOATS_PER_THREAD / THREADS_PER_BLOCK), len(basis)
        launch_config = (
            grid,
            THREADS_PER_BLOCK,
            torch.float64.itemsize * _DESCENT_TERM_COUNT * THREADS_PER_BLOCK,
        )
        block_sums = basis.new_empty(*grid, _DESCENT_TERM_COUNT, dtype=torch.float64)
        product_operands = *rows, variance, block_sums, *sizes, float(frame_weight)
        self.launch_kernel("compute_descent_products", *launch_config, product_operands)
        step_operands = *rows, block_sums, *sizes, int(in_step), RELATIVE_RIDGE
        self.launch_kernel("apply_descent_step", *launch_config, step_operands)

    def scatter(self, table: TravelTable, image: Tensor, out: Tensor) -> Tensor:
        """Overwrite `out` with the traces of `image`, and return it."""
        table.check_operands(image, out)
        self._launch_table_kernel(
            "scatter", table, _to_contiguous(image), out.zero_(), table.peak_weight
        )
        return out

    def delay_and_sum(self, table: TravelTable, traces: Tensor) -> Tensor:
        """Return the adjoint of `scatter`, as (batch, pixel)."""
        table.check_operands(traces=traces)
        image = traces.new_zeros(len(traces), table.n_pixels)
        self._launch_table_kernel("delay_and_sum", table, image, _to_contiguous(traces))
        return image

    def sum_by_element(self, table: TravelTable, traces: Tensor) -> Tensor:
        """Return each element's contribution to `delay_and_sum`, as (element, pixel)."""
        table.check_single_patch_traces(traces)
        out = traces.new_empty(table.n_elements, table.n_pixels)
        sizes = *out.shape, traces.shape[2], table.first_sample
        grid = math.ceil(table.n_pixels / THREADS_PER_BLOCK), table.n_elements
        operands = table.delay, table.weight, _to_contiguous(traces), out, *sizes
        self.launch_kernel("sum_by_element", grid, THREADS_PER_BLOCK, 0, operands)
        return out

    def _launch_table_kernel(
        self, name: str, table: TravelTable, image: Tensor, traces: Tensor, *extra_operands: float
    ) -> None:
        """Launch `scatter` or `delay_and_sum`, which have the same grid and leading operands."""
        n_patches, n_groups, n_pixels, _ = table.delay.shape
        n_pixel_blocks = table.block_delay_ranges.shape[2]
        # Beyond the window, one sample holds the last late tap and one the images' peak values.
        max_window_samples = self.max_shared_memory_bytes // _WINDOW_BYTES_PER_SAMPLE - 2
        window_samples = min(table.block_span_samples, _MAX_WINDOW_SAMPLES, max_window_samples)
        shared_bytes = _WINDOW_BYTES_PER_SAMPLE * (window_samples + 2)
        grid = count_pairs(n_groups), n_patches * n_pixel_blocks, math.ceil(len(image) / 2)
        tensors = table.delay, table.block_delay_ranges, table.weight, image, traces
        table_sizes = n_groups, n_pixels, n_pixel_blocks, table.n_elements, table.first_sample
        data_sizes = len(image), traces.shape[2], window_samples
        operands: tuple[Tensor | float, ...] = *tensors, *table_sizes, *data_sizes, *extra_operands
        self.launch_kernel(name, grid, THREADS_PER_BLOCK, shared_bytes, operands)


def _to_contiguous(values: Tensor) -> Tensor:
    return values.resolve_conj().contiguous()
