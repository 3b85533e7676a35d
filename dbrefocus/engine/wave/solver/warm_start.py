"""Starting a fit from the previous frame's image, wherever the two frames are coherent."""

from typing import NamedTuple

import torch
from torch import Tensor

from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, smooth_2d
from dbrefocus.kernels import Kernels

_SMOOTHING_PIXELS = 3.0  # independent speckle then has a coherence of a few percent
_COLD_STEP_LENGTH = 0.5  # about that of a cold start along its first direction


class WarmStart(NamedTuple):
    """The maps (row, column) that one frame's fit passes to the next."""

    backprojection: Tensor  # the weighted delay-and-sum image of the frame
    image: Tensor  # ρ

    def compute_initial_direction(
        self, kernels: Kernels, backprojection: Tensor, direction: Tensor
    ) -> Tensor:
        """Return the first search direction for the next frame.

        Small motion rotates the phase of a patch of ρ and of its backprojection equally. Large
        motion decorrelates the two backprojections, and the patch then starts cold. Σ is not
        reused: a new estimate performed as well, and cannot become stale.

        Args:
            backprojection: That of the next frame.
            direction: The first direction of a cold start.
        """
        cross_product = backprojection * self.backprojection.conj()
        maps = torch.stack(
            [
                cross_product.real,
                cross_product.imag,
                compute_power(self.backprojection),
                compute_power(backprojection),
            ]
        )
        real, imag, previous_power, current_power = smooth_2d(kernels, maps, _SMOOTHING_PIXELS)
        gain = torch.complex(real, imag) * (previous_power + DIVISION_EPSILON).reciprocal()
        coherence = compute_power(gain) * previous_power / (current_power + DIVISION_EPSILON)
        coherence = coherence.clamp(max=1)
        return self.image * gain * coherence + direction * (_COLD_STEP_LENGTH * (1 - coherence))
