"""`TravelTable`: the one-way delays and weights that `scatter` and `delay_and_sum` read."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

#: Elements are stored in groups, so that a kernel reads contiguous memory for 4 x 4 pairs.
ELEMENT_GROUP_SIZE = 4
#: Delays are fixed point: adding two gives a pair's sample and its fraction with no rounding.
FRACTION_BITS = 6
#: The maximum pixels per GPU thread block, which keeps their trace samples in shared memory.
PIXEL_BLOCK_SIZE = 2048


@dataclass(frozen=True)
class TravelTable:
    """Delay and complex weight from every element to every pixel, in one or more patches.

    Pixel p contributes to its patch's trace of pair (t, r) with weight
    `weight[t, p] * weight[r, p]`, at the fractional sample
    `(delay[t, p] + delay[r, p]) / 2**FRACTION_BITS + first_sample`. Only pairs with t <= r are
    stored, in the order of `torch.triu_indices`. Samples outside a trace are dropped. Images and
    traces concatenate the patches.
    """

    #: int32 (patch, group, pixel, element of the group), non-negative.
    delay: Tensor
    #: complex64, shaped like `delay`, and zero beyond the last element.
    weight: Tensor
    n_elements: int
    #: The trace sample of a two-way `delay` of zero.
    first_sample: int
    #: An exclusive upper bound on every two-way `delay`.
    delay_bound_samples: int
    #: int32 (patch, group, pixel block, 2, element of the group): the minimum and maximum `delay`.
    block_delay_ranges: Tensor
    #: The maximum number of samples of one trace that one pixel block touches.
    block_span_samples: int
    #: The maximum magnitude of `weight`.
    peak_weight: float

    @classmethod
    def from_delays(cls, delay_samples: Tensor, weight: Tensor) -> Self:
        """Pack one-way delays and weights, both (element, pixel) or (patch, element, pixel)."""
        n_elements, n_pixels = weight.shape[-2:]
        weight = weight.to(torch.cfloat)
        min_delay = int(delay_samples.min().floor())
        delay = (delay_samples - min_delay).mul_(1 << FRACTION_BITS).round_().to(torch.int32)
        delay = _group_elements(delay.reshape(-1, n_elements, n_pixels))
        n_blocks = math.ceil(n_pixels / PIXEL_BLOCK_SIZE)
        blocks = delay.split(math.ceil(n_pixels / n_blocks), dim=2)
        ranges = torch.stack([torch.stack(block.aminmax(dim=2), dim=2) for block in blocks], dim=2)
        return cls(
            delay=delay,
            weight=_group_elements(weight.reshape(-1, n_elements, n_pixels)),
            n_elements=n_elements,
            first_sample=2 * min_delay,
            delay_bound_samples=(2 * int(ranges.max()) >> FRACTION_BITS) + 1,
            block_delay_ranges=ranges,
            block_span_samples=(2 * int(ranges.diff(dim=3).max()) >> FRACTION_BITS) + 3,
            peak_weight=math.sqrt(float((weight.real.square() + weight.imag.square()).max())),
        )

    @property
    def n_pixels(self) -> int:
        """The pixel count of all patches together."""
        return len(self.delay) * self.delay.shape[2]

    @property
    def n_traces(self) -> int:
        """The trace count of all patches together."""
        return len(self.delay) * count_pairs(self.n_elements)

    def check_operands(self, image: Tensor | None = None, traces: Tensor | None = None) -> None:
        """Raise `ValueError` for operands that a kernel would read or write out of bounds.

        If both are passed, `traces` is the output of `scatter` and must be contiguous.
        """
        if image is not None:
            self._check_tensor("image", image, ndim=2, axis_size=self.n_pixels)
        if traces is not None:
            self._check_tensor("traces", traces, ndim=3, axis_size=self.n_traces)
        if image is None or traces is None:
            return
        if len(image) != len(traces) or not traces.is_contiguous():
            raise ValueError(
                f"traces must be contiguous with the image's batch size {len(image)}, got shape "
                f"{tuple(traces.shape)} with strides {traces.stride()}"
            )

    def check_single_patch_traces(self, traces: Tensor) -> None:
        """Raise `ValueError` unless the table has one patch and `traces` is a valid batch of 1."""
        self.check_operands(traces=traces)
        if len(traces) != 1 or len(self.delay) != 1:
            raise ValueError(
                "expected 1 patch and traces with batch size 1, got "
                f"{len(self.delay)} patches and batch size {len(traces)}"
            )

    def _check_tensor(self, name: str, tensor: Tensor, ndim: int, axis_size: int) -> None:
        if tensor.ndim != ndim or tensor.shape[1] != axis_size:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, "
                f"expected {ndim} axes with shape[1] == {axis_size}"
            )
        if tensor.dtype != torch.cfloat or tensor.device != self.delay.device:
            raise ValueError(
                f"{name} must be complex64 on {self.delay.device}, "
                f"got {tensor.dtype} on {tensor.device}"
            )


def count_pairs(n_elements: int) -> int:
    """Return the number of element pairs (t, r) with t <= r."""
    return n_elements * (n_elements + 1) // 2


def build_pair_indices(n_elements: int, device: torch.device | None = None) -> Tensor:
    """Return the trace index of each pair, as a symmetric (element, element) matrix."""
    rows, columns = torch.triu_indices(n_elements, n_elements, device=device)
    indices = rows.new_empty(n_elements, n_elements)
    indices[rows, columns] = indices[columns, rows] = torch.arange(len(rows), device=device)
    return indices


def _group_elements(values: Tensor) -> Tensor:
    """Zero-pad (patch, element, pixel) and reorder it to (patch, group, pixel, element)."""
    padding = -values.shape[1] % ELEMENT_GROUP_SIZE
    if padding:
        values = torch.nn.functional.pad(values, (0, 0, 0, padding))
    return values.unflatten(1, (-1, ELEMENT_GROUP_SIZE)).transpose(2, 3).contiguous()
