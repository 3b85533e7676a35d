"""Benchmarks of the tuned kernels at a frame's size, against plain torch on the same operands."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dbrefocus.bench.flop_counter import FlopCounter
from dbrefocus.bench.machine import measure_kernel_time_s
from dbrefocus.bench.scene import Scene
from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.frame_operators import (
    MultistaticFrameOperator,
    PatchFrameOperator,
)
from dbrefocus.engine.operators.ray.scattering import MultistaticScattering
from dbrefocus.engine.operators.ray.tables import RayTables
from dbrefocus.engine.preprocessing.noise import divide_by_scale, estimate_noise
from dbrefocus.engine.preprocessing.pulse import PulseEstimator, compute_margin_samples
from dbrefocus.engine.runtime.graphs import GraphedFunction
from dbrefocus.kernels import Kernels
from dbrefocus.verify.kernel_checks import draw_complex_normal


class KernelComparison(NamedTuple):
    """A tuned operation, and the reference implementations to time it against, by name."""

    name: str
    size_label: str
    operation: Callable[[], object]
    references: dict[str, Callable[[], object]]
    #: Whether the operations may call `run_on_parallel_streams`.
    uses_parallel_streams: bool = False


def benchmark_kernels(scene: Scene, kernels: Kernels) -> Iterator[dict[str, Any]]:
    """Yield a row of times and rates for each kernel, size and reference implementation."""
    device = kernels.device
    counter = FlopCounter()
    counted_kernels = counter.instrument_kernels(kernels)
    for comparison in chain(
        _build_matrix_comparisons(scene, counted_kernels),
        _build_operator_comparisons(scene, counted_kernels),
    ):
        measure_time_s = (
            _measure_engine_graph_time_s
            if comparison.uses_parallel_streams
            else measure_kernel_time_s
        )
        time_s = measure_time_s(comparison.operation, device)
        counter.flop_count = counter.byte_count = 0
        with counter:
            comparison.operation()
        row = {
            "kernel": comparison.name,
            "size": comparison.size_label,
            "ms": 1e3 * time_s,
            "gflop_s": counter.flop_count / time_s / 1e9,
            "gb_s": counter.byte_count / time_s / 1e9,
        }
        for name, reference in comparison.references.items():
            # torch.linalg reads its status on the host, so a graph cannot capture it.
            reference_s = measure_time_s(reference, device, use_graph="linalg" not in name)
            yield row | {"peer": name, "peer_ms": 1e3 * reference_s, "ratio": reference_s / time_s}


def _measure_engine_graph_time_s(
    operation: Callable[[], object], device: torch.device, use_graph: bool = True
) -> float:
    """Time `operation` as a `GraphedFunction`. Triton's graph would serialise its branches."""
    replay = GraphedFunction(operation, device, enabled=use_graph)
    replay()  # captures the graph
    return measure_kernel_time_s(replay, device, use_graph=False)


def _build_matrix_comparisons(scene: Scene, kernels: Kernels) -> Iterator[KernelComparison]:
    """Yield the per-bin matrix kernels, for encodings `h`, estimates `x` and measurements `y`."""
    n_elements, n_bins, _ = scene.probe.frame_shape
    device = kernels.device
    x = draw_complex_normal(device, 2, n_bins, n_elements, n_elements)
    for n_transmits in (4, 16, n_elements):
        h = draw_complex_normal(device, n_bins, n_transmits, n_elements, seed=1)
        y = draw_complex_normal(device, n_bins, n_transmits, n_elements, seed=2)
        damping = torch.full((n_bins,), 0.1, device=device)
        size_label = f"{n_bins} of {n_transmits} x {n_elements}"
        yield KernelComparison(
            "matmul",
            size_label,
            partial(kernels.matmul, h, x[0]),
            {"torch.matmul": partial(torch.matmul, h, x[0])},
        )
        yield KernelComparison(
            "guidance",
            f"{size_label}, 2 samples",
            partial(kernels.guidance, h, x, y),
            {"unfused torch": partial(_compute_unfused_guidance, h, x, y)},
        )
        yield KernelComparison(
            "pseudoinverse",
            size_label,
            partial(kernels.pseudoinverse, h, damping),
            {
                "torch.linalg.cholesky": partial(_compute_cholesky_pseudoinverse, h, damping),
                "torch.linalg.pinv": partial(torch.linalg.pinv, h),
            },
        )


def _build_operator_comparisons(scene: Scene, kernels: Kernels) -> Iterator[KernelComparison]:
    """Yield HG and its adjoint, by patches and by every element pair, if the scene has patches."""
    acquisition, frame = scene.get_frame("random", 4)
    frame = frame.to(kernels.device)
    encoding = Encoding(acquisition, kernels, compute_margin_samples(acquisition))
    noise = estimate_noise(encoding, frame)
    pulse_estimator = PulseEstimator(encoding.fourier, kernels)
    pulse = pulse_estimator(divide_by_scale(frame, noise.scale), noise.noise_variance)
    band = pulse_estimator.build_band(pulse)
    calibration = Calibration.from_acquisition(encoding.acquisition)
    tables = RayTables(encoding, band, calibration)
    operator = tables.build_frame_operator(encoding, calibration)
    if not isinstance(operator, PatchFrameOperator):
        return
    scattering = MultistaticScattering.from_field_of_view(encoding, band, tables.field_of_view)
    reference = MultistaticFrameOperator(encoding, band, scattering)
    size_label = f"4 transmits, {tables.field_of_view.pixel_indices.numel()} pixels"
    image = draw_complex_normal(kernels.device, 1, *tables.field_of_view.shape)
    yield KernelComparison(
        "HG",
        size_label,
        partial(operator.forward, image),
        {"every pair": partial(reference.forward, image)},
        uses_parallel_streams=True,
    )
    yield KernelComparison(
        "HG adjoint",
        size_label,
        partial(operator.adjoint, frame[None]),
        {"every pair": partial(reference.adjoint, frame[None])},
        uses_parallel_streams=True,
    )


def _compute_unfused_guidance(h: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    residual = y - h @ x
    return h.mH @ residual, torch.linalg.vector_norm(residual, dim=(1, 2, 3))


def _compute_cholesky_pseudoinverse(h: Tensor, damping: Tensor) -> Tensor:
    """Return Hᴴ(HHᴴ + damping²)⁻¹ by the fastest torch method that is as accurate as the kernel."""
    h = h.to(torch.cdouble)
    gram = h @ h.mH
    gram.diagonal(dim1=1, dim2=2).add_(damping[:, None] ** 2)
    factor = torch.linalg.cholesky(gram)
    forward_solution = torch.linalg.solve_triangular(factor, h, upper=False)
    solution = torch.linalg.solve_triangular(factor.mH, forward_solution, upper=True)
    return solution.mH.to(torch.cfloat)
