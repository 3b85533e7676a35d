"""A network at reduced precision, behind float32 inputs and outputs."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from dbrefocus.network.unet import UNet

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
#: The maximum relative error against float32 torch. The fp32 value allows for TF32.
TOLERANCES = {"fp32": 5e-3, "fp16": 2e-2, "bf16": 1e-1}


class PrecisionWrapper(nn.Module):
    """Runs `network` at `precision`, a key of `DTYPES`. Below fp32, it holds a copy."""

    def __init__(self, network: UNet, precision: str) -> None:
        super().__init__()
        self.dtype = DTYPES[precision]
        self.network = network if precision == "fp32" else deepcopy(network).to(self.dtype)

    def forward(self, volume: Tensor, condition: Tensor) -> Tensor:
        return self.network(volume.to(self.dtype), condition).float()
