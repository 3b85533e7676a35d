"""A benchmark of the paper's network. Its weights are untrained, which does not affect its time."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch

from dbrefocus.bench.flop_counter import FlopCounter
from dbrefocus.bench.machine import RooflineLimits, measure_kernel_time_s
from dbrefocus.network.backends import NetworkFunction
from dbrefocus.network.precision import PrecisionWrapper
from dbrefocus.network.unet import UNet
from dbrefocus.training.presets import FLOW_PRESETS

#: By sampler: the network evaluations in a frame, and whether they are back-propagated.
_SAMPLER_WORKLOADS = {"flower": (16 * 2, False), "dps": (1000 * 8, True)}
#: A crop is not halved further once no side is longer than this.
_MIN_CROP_SIZE = 16


def benchmark_paper_network(
    shape: tuple[int, int, int],
    device: torch.device,
    roofline_limits: RooflineLimits,
    time_limit_s: float,
) -> Iterator[dict[str, Any]]:
    """Yield, for each sampler, the time of one evaluation and the extrapolated time of a frame.

    Args:
        shape: The multistatic shape (transmit element, sample, receiver).
        device: Where the network runs. A GPU runs it in a CUDA graph.
        roofline_limits: The limits of `device`. The network runs in bf16 if they include it.
        time_limit_s: If the full `shape` would exceed this, a crop is timed and scaled by FLOPs.
    """
    architecture = FLOW_PRESETS["paper"].architecture
    precision = "bf16" if "bf16" in roofline_limits.gflop_s else "fp32"
    untrained_network = UNet.create_untrained(architecture).requires_grad_(False)
    network = PrecisionWrapper(untrained_network, precision).to(device)
    with torch.device("meta"):
        meta_network = UNet(architecture).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    # Two runs, at an assumed third of the attainable rate, must fit in the limit.
    flop_budget = time_limit_s * roofline_limits.gflop_s[precision] * 1e9 / 6

    for sampler, (evaluation_count, needs_gradient) in _SAMPLER_WORKLOADS.items():
        count_flops = partial(_count_network_flops, meta_network, needs_gradient=needs_gradient)
        crop_shape = list(shape)
        while count_flops(crop_shape) > flop_budget and max(crop_shape) > _MIN_CROP_SIZE:
            crop_shape[crop_shape.index(max(crop_shape))] //= 2
        crop_flops = count_flops(crop_shape)

        volume = torch.randn(1, 2, *crop_shape, generator=generator).to(device)
        evaluate_crop = partial(_evaluate_network, network, volume, needs_gradient)
        crop_s = measure_kernel_time_s(evaluate_crop, device)
        step_s = crop_s * count_flops(shape) / crop_flops
        yield {
            "sampler": sampler,
            "precision": precision,
            "timed_shape": crop_shape,
            "step_ms": 1e3 * step_s,
            "step_extrapolated": crop_shape != list(shape),
            "gflop_s": crop_flops / crop_s / 1e9,
            "evaluations": evaluation_count,
            "extrapolated_frame_s": evaluation_count * step_s,
        }


def _count_network_flops(meta_network: UNet, shape: Sequence[int], needs_gradient: bool) -> float:
    with FlopCounter() as counter:
        _evaluate_network(meta_network, torch.empty(1, 2, *shape, device="meta"), needs_gradient)
    return counter.flop_count


def _evaluate_network(network: NetworkFunction, volume: torch.Tensor, needs_gradient: bool) -> None:
    with torch.set_grad_enabled(needs_gradient):
        network_input = volume.detach().requires_grad_(needs_gradient)
        output = network(network_input, volume.new_full((1,), 0.5))
    if needs_gradient:
        torch.autograd.grad(output, network_input, volume)
