"""Checks of every kernel against its float64 reference, at degenerate and unaligned sizes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from dbrefocus.kernels import Kernels, reference
from dbrefocus.kernels.slab import BIN_BLOCK_SIZE, Slab
from dbrefocus.kernels.table import ELEMENT_GROUP_SIZE, TravelTable

#: The output of a back end, and the reference output.
type ActualAndExpected = tuple[Tensor, Tensor]
#: The bound on an error's magnitude, and the error of a result that is NaN or has the wrong shape.
MAX_ERROR_DB = 300.0

# Each size holds the leading arguments of the kernel's `_run_*` function.
_MATMUL_SIZES = [(1, 1, 1), (4, 80, 80), (33, 17, 65), (80, 3, 7)]
_GUIDANCE_SIZES = [(1, 2, 1), (4, 80, 80), (7, 19, 33), (13, 5, 3), (37, 19, 33), (80, 80, 5)]
_PSEUDOINVERSE_SIZES = [(1, 2), (4, 80), (80, 80), (33, 17), (101, 131), (29, 503)]
_SMOOTH_SIZES = [(1, 1, 0.5), (37, 5, 1.4), (19, 1, 30), (9, 131, 1.4)]
_DESCEND_SIZES = [(1, 3, 5, 0), (3, 1031, 4099, 0), (2, 2053, 77, 1)]
_FFT_SIZES = [(1, 1, 1, 1), (37, 45, 7, 1), (97, 120, 43, 1), (31, 75, 67, 0), (64, 64, 9, 0)]
_TABLE_SIZES = [(1, 2, 1, 41), (7, 5, 37, 41), (2, 13, 131, 41), (2, 6, 4099, 700)]
#: Zero transmits selects the multistatic output, with one trace for each element pair.
_SLAB_SIZES = [
    (1, 1, 1, 4, 1),
    (3, 2, 13, 8, 3),
    (7, 1, 18, 12, 5),
    (3, 2, 13, 8, 0),
    (3, 1, 9, 12, 0),
]


@dataclass(frozen=True)
class Check:
    """One accuracy check. Saved baselines identify it by `subject` and `case`."""

    subject: str  # a kernel, a method or a network back end
    case: str
    tolerance_db: float  # the largest passing error
    compute_outputs: Callable[[Kernels], ActualAndExpected]

    def measure_error_db(self, kernels: Kernels) -> float:
        """Return ‖actual − expected‖ / ‖expected‖ in dB, clamped to ±`MAX_ERROR_DB`."""
        actual, expected = self.compute_outputs(kernels)
        actual = actual.cpu().to(torch.cdouble)
        expected = expected.cpu().to(torch.cdouble)
        if actual.shape != expected.shape:
            return MAX_ERROR_DB
        relative_error = (actual - expected).norm() / expected.norm()
        error_db = (20 * relative_error.log10()).nan_to_num(MAX_ERROR_DB)
        return float(error_db.clamp(-MAX_ERROR_DB, MAX_ERROR_DB))


def build_kernel_checks() -> list[Check]:
    """Return a check for each kernel and size."""
    checks = []

    def add_checks(
        subject: str,
        run_kernel: Callable[..., ActualAndExpected],
        axis_names: str,
        sizes: Iterable[Sequence[float]],
        tolerance_db: float = -120,
    ) -> None:
        for size in sizes:
            axes = zip(axis_names.split(), size, strict=True)
            case = " ".join(f"{name}={value}" for name, value in axes)
            checks.append(Check(subject, case, tolerance_db, partial(run_kernel, *size)))

    fft_axes = "samples length receivers complex"
    table_axes = "images elements pixels samples"
    slab_axes = "images halves elements nodes transmits"
    guidance_axes = "transmits elements receivers"
    single_image_sizes = [size[1:] for size in _TABLE_SIZES]

    add_checks("matmul", _run_matmul, "m k n", _MATMUL_SIZES, tolerance_db=-110)
    add_checks("guidance", _run_guidance, guidance_axes, _GUIDANCE_SIZES, tolerance_db=-110)
    add_checks("pseudoinverse", _run_pseudoinverse, "transmits elements", _PSEUDOINVERSE_SIZES)
    add_checks("smooth", _run_smooth, "count inner width", _SMOOTH_SIZES)
    add_checks("descend", _run_descend, "frames pixels values in_step", _DESCEND_SIZES)
    add_checks("spectrum", _run_spectrum, fft_axes, _FFT_SIZES)
    add_checks("signal", _run_signal, fft_axes, _FFT_SIZES)
    # In these two, a GPU accumulates in fixed point, with 19 bits or more for each term.
    add_checks("scatter", _run_scatter, table_axes, _TABLE_SIZES, tolerance_db=-90)
    add_checks("echo", _run_echo, slab_axes, _SLAB_SIZES, tolerance_db=-90)
    add_checks("echo_adjoint", _run_echo_adjoint, slab_axes, _SLAB_SIZES)
    add_checks("delay_and_sum", _run_delay_and_sum, table_axes, _TABLE_SIZES)
    add_checks("sum_by_element", _run_sum_by_element, "elements pixels samples", single_image_sizes)
    return checks


def draw_complex_normal(device: torch.device, *shape: int, seed: int = 0) -> Tensor:
    """Return complex64 standard normal values, which for one `seed` are equal on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=torch.cfloat, generator=generator).to(device)


def _run_matmul(m: int, k: int, n: int, kernels: Kernels) -> ActualAndExpected:
    a = draw_complex_normal(kernels.device, 2, m, k)
    b = draw_complex_normal(kernels.device, 2, k, n, seed=1)
    return kernels.matmul(a, b), reference.matmul(a, b)


def _run_guidance(
    n_transmits: int, n_elements: int, n_receivers: int, kernels: Kernels
) -> ActualAndExpected:
    h = draw_complex_normal(kernels.device, 2, n_transmits, n_elements, seed=0)
    x = draw_complex_normal(kernels.device, 2, 2, n_elements, n_receivers, seed=1)
    y = draw_complex_normal(kernels.device, 2, n_transmits, n_receivers, seed=2)
    actual = kernels.guidance(h, x, y)
    expected = reference.guidance(h, x, y)
    return _concatenate_normalised(zip(actual, expected, strict=True))


def _run_pseudoinverse(n_transmits: int, n_elements: int, kernels: Kernels) -> ActualAndExpected:
    """Invert matrices whose singular values span six decades, with damping that spans four."""
    random_matrices = draw_complex_normal(torch.device("cpu"), 3, n_transmits, n_elements)
    u, singular_values, vh = torch.linalg.svd(random_matrices, full_matrices=False)
    h = u * torch.logspace(0, -6, singular_values.shape[1]) @ vh
    damping = torch.tensor([1e-4, 1e-2, 3])
    actual = kernels.pseudoinverse(h.to(kernels.device), damping.to(kernels.device)).cpu()
    expected = reference.pseudoinverse(h, damping)
    return _concatenate_normalised(zip(actual, expected, strict=True))


def _run_smooth(length: int, inner_size: int, width: float, kernels: Kernels) -> ActualAndExpected:
    values = draw_complex_normal(kernels.device, 3, length, inner_size).abs()
    return kernels.smooth(values, width), reference.smooth(values, width)


def _run_descend(
    batch_size: int, n_pixels: int, n_values: int, has_shared_step: int, kernels: Kernels
) -> ActualAndExpected:
    device = kernels.device
    basis = draw_complex_normal(device, batch_size, 3, 2 * n_pixels).real.contiguous()
    echoes = draw_complex_normal(device, batch_size, 4, n_values).real.contiguous()
    echoes[:, 3] += echoes[:, :3].sum(dim=1)  # so that all three step coefficients are significant
    data_weights = draw_complex_normal(device, n_values, seed=1).abs() + 0.1
    variance = draw_complex_normal(device, n_pixels, seed=1).abs() + 0.1
    weighted_echoes = echoes * data_weights
    actual = basis, echoes, weighted_echoes
    expected = basis.double(), echoes.double(), weighted_echoes.double()
    kernels.descend(*actual, variance, 0.5, bool(has_shared_step))  # in place
    reference.descend(*expected, variance, 0.5, bool(has_shared_step))
    return _concatenate_normalised(zip(actual, expected, strict=True))


def _run_spectrum(
    n_samples: int, length: int, n_receivers: int, is_complex: int, kernels: Kernels
) -> ActualAndExpected:
    signal = draw_complex_normal(kernels.device, 2, 3, n_receivers, n_samples).mH
    if not is_complex:
        signal = signal.real
    return _concatenate_normalised(
        (kernels.spectrum(signal, length, bins), reference.spectrum(signal, length, bins))
        for bins in (None, _select_bin_subset(length, is_complex, kernels.device))
    )


def _run_signal(
    n_samples: int, length: int, n_receivers: int, is_complex: int, kernels: Kernels
) -> ActualAndExpected:
    all_bins = torch.arange(_count_bins(length, is_complex), device=kernels.device)
    output_pairs = []
    for bins in (None, _select_bin_subset(length, is_complex, kernels.device)):
        bin_indices = all_bins if bins is None else bins
        spectrum = draw_complex_normal(kernels.device, 2, len(bin_indices), n_receivers, 3).mH
        if not is_complex:  # cuFFT's result is undefined unless the DC and Nyquist bins are real
            spectrum[:, 2 * bin_indices % length == 0] = 1
        operands = spectrum, length, bins, n_samples, bool(is_complex)
        output_pairs.append((kernels.signal(*operands), reference.signal(*operands)))
    return _concatenate_normalised(output_pairs)


def _count_bins(length: int, is_complex: int) -> int:
    return length if is_complex else length // 2 + 1


def _select_bin_subset(length: int, is_complex: int, device: torch.device) -> Tensor:
    """Return the index of every second bin, rotated so that the indices are not sorted."""
    return torch.arange(0, _count_bins(length, is_complex), 2, device=device).roll(3)


def _run_echo(
    batch_size: int,
    n_halves: int,
    n_elements: int,
    n_nodes: int,
    n_transmits: int,
    kernels: Kernels,
) -> ActualAndExpected:
    slab, weights = build_random_slab(n_halves, n_elements, n_nodes, n_transmits, kernels.device)
    images = draw_complex_normal(kernels.device, batch_size, slab.image_size, seed=2)
    return kernels.echo(slab, weights, images), reference.echo(slab, weights, images)


def _run_echo_adjoint(
    batch_size: int,
    n_halves: int,
    n_elements: int,
    n_nodes: int,
    n_transmits: int,
    kernels: Kernels,
) -> ActualAndExpected:
    slab, weights = build_random_slab(n_halves, n_elements, n_nodes, n_transmits, kernels.device)
    echoes = draw_complex_normal(kernels.device, batch_size, *slab.get_echo_shape(weights), seed=3)
    images = 100 * draw_complex_normal(kernels.device, batch_size, slab.image_size, seed=2)
    expected = reference.echo_adjoint(slab, weights, echoes, images.to(torch.cdouble))
    return kernels.echo_adjoint(slab, weights, echoes, images), expected


def build_random_slab(
    n_halves: int, n_elements: int, n_nodes: int, n_transmits: int, device: torch.device
) -> tuple[Slab, Tensor | None]:
    """Return a random slab of three patches, and its transmit weights.

    The first patch has inactive elements, the second has a single group of skeleton elements, and
    the third has padding pixels.

    Args:
        n_halves: 2 if a mirrored half of the image uses the same travel table, otherwise 1.
        n_elements: The number of array elements.
        n_nodes: The maximum number of skeleton elements in a patch.
        n_transmits: The number of transmits. With 0, the weights are None.
        device: The device of all tensors.
    """
    n_patches = 3
    patch_size = 37
    image_size = 250
    padded_element_count = n_elements + -n_elements % ELEMENT_GROUP_SIZE
    total_patch_count = n_halves * n_patches

    skeleton_counts = torch.tensor(
        [n_nodes, ELEMENT_GROUP_SIZE, n_nodes], dtype=torch.int32, device=device
    )
    skeleton_mask = torch.arange(n_nodes, device=device) < skeleton_counts[:, None]
    table_shape = n_patches, n_nodes, patch_size
    delays = _draw_unit_interval(device, *table_shape) * 20
    path_weights = draw_complex_normal(device, *table_shape, seed=1) * skeleton_mask[..., None]

    permutation = draw_complex_normal(device, image_size, seed=4).real.argsort()
    pixel_indices = permutation[: total_patch_count * patch_size].view(n_halves, n_patches, -1)
    pixel_indices[:, 2, -2:] = -1

    active_range = torch.tensor(
        [[0, padded_element_count]] * total_patch_count, dtype=torch.int32, device=device
    )
    active_range[0, 0] = min(ELEMENT_GROUP_SIZE, padded_element_count - ELEMENT_GROUP_SIZE)
    element_indices = torch.arange(padded_element_count, device=device)
    element_mask = (element_indices >= active_range[:, :1]) & (element_indices < n_elements)
    matrix_mask = element_mask[..., None] & skeleton_mask.repeat(n_halves, 1)[:, None]
    matrix = draw_complex_normal(device, *matrix_mask.shape, seed=5).real * matrix_mask

    def draw_phasors(count: int) -> Tensor:
        shape = total_patch_count, padded_element_count, count
        return draw_complex_normal(device, *shape, seed=count)

    n_bins = 2 * BIN_BLOCK_SIZE
    slab = Slab(
        travel_table=TravelTable.from_delays(delays, path_weights),
        pixel_indices=pixel_indices,
        n_skeleton_elements=skeleton_counts,
        trace_length=45,
        centre_bin=13,
        bin_gains=draw_complex_normal(device, n_bins, seed=6),
        n_elements=n_elements,
        interpolation_matrix=matrix,
        fine_phasors=draw_phasors(BIN_BLOCK_SIZE),
        coarse_phasors=draw_phasors(2),
        active_element_range=active_range,
        image_size=image_size,
    )
    weights = draw_complex_normal(device, total_patch_count, n_nodes, n_transmits, n_bins, seed=7)
    return slab, weights if n_transmits else None


def _run_scatter(
    batch_size: int, n_elements: int, n_pixels: int, n_samples: int, kernels: Kernels
) -> ActualAndExpected:
    table = build_random_table(n_elements, n_pixels, n_samples, kernels.device)
    images = draw_complex_normal(kernels.device, table.n_pixels, batch_size, seed=2).mH
    traces = images.new_full((batch_size, table.n_traces, n_samples), torch.nan)
    expected = reference.scatter(table, images, traces.to(torch.cdouble))
    return kernels.scatter(table, images, traces), expected


def _run_delay_and_sum(
    batch_size: int, n_elements: int, n_pixels: int, n_samples: int, kernels: Kernels
) -> ActualAndExpected:
    table = build_random_table(n_elements, n_pixels, n_samples, kernels.device)
    traces = draw_complex_normal(kernels.device, batch_size, table.n_traces, n_samples, seed=3)
    return kernels.delay_and_sum(table, traces), reference.delay_and_sum(table, traces)


def _run_sum_by_element(
    n_elements: int, n_pixels: int, n_samples: int, kernels: Kernels
) -> ActualAndExpected:
    table = build_random_table(n_elements, n_pixels, n_samples, kernels.device, n_patches=1)
    traces = draw_complex_normal(kernels.device, 1, table.n_traces, n_samples, seed=3)
    return kernels.sum_by_element(table, traces), reference.sum_by_element(table, traces)


def build_random_table(
    n_elements: int, n_pixels: int, n_samples: int, device: torch.device, n_patches: int = 2
) -> TravelTable:
    """Return a random table whose delays fall before, inside and after a trace of `n_samples`.

    Its delays and weights are (`n_patches`, `n_elements`, `n_pixels`).
    """
    shape = n_patches, n_elements, n_pixels
    trace_fractions = _draw_unit_interval(device, *shape) * 0.9 - 0.15
    path_weights = draw_complex_normal(device, *shape, seed=1)
    return TravelTable.from_delays(trace_fractions * n_samples, path_weights)


def _draw_unit_interval(device: torch.device, *shape: int) -> Tensor:
    """Return float64 logit-normal values in (0, 1)."""
    return draw_complex_normal(device, *shape).real.double().mul(2).sigmoid()


def _concatenate_normalised(output_pairs: Iterable[ActualAndExpected]) -> ActualAndExpected:
    """Concatenate the pairs, each divided by its expected norm so that all have equal weight."""
    actual_parts = []
    expected_parts = []
    for actual, expected in output_pairs:
        norm = expected.norm()
        actual_parts.append(actual.flatten().to(torch.cdouble) / norm)
        expected_parts.append(expected.flatten().to(torch.cdouble) / norm)
    return torch.cat(actual_parts), torch.cat(expected_parts)
