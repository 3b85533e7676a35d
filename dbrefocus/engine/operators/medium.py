"""The medium as the state of one frame, apart from the probe's calibration."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration


class MediumState(NamedTuple):
    """Tensors on the plan's device. A frame's CUDA graph takes them as inputs."""

    #: (depth, lateral) float32, relative to the uniform medium's, over `slowness_size_m`.
    slowness: Tensor

    @classmethod
    def from_calibration(cls, calibration: Calibration, device: torch.device) -> Self:
        """Return the medium that `calibration` was estimated in."""
        return cls(torch.from_numpy(calibration.slowness).to(device, torch.float32))
