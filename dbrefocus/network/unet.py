"""A 3D residual U-Net with axial attention (Penninga and van Sloun, arXiv:2610.03419).

The attribute names of these modules are checkpoint keys, so renaming one changes the file format.
"""

import math
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, rms_norm, scaled_dot_product_attention, silu

from dbrefocus.network.architecture import Architecture, IntTriple

#: Fourier features of the condition, which lies between 0 and 1 and has a smooth effect.
_HARMONIC_COUNT = 8
#: Bounds the gate, so that a very bright echo grows only linearly through the blocks.
_MAX_GATE = 4
_NORM_EPSILON = 1e-4


class UNet(nn.Module):
    """Maps volumes (batch, channel, a, b, c) of any size, given a scalar condition for each."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.embed = nn.Sequential(
            nn.Linear(2 * _HARMONIC_COUNT, architecture.embedding),
            nn.SiLU(),
            nn.Linear(architecture.embedding, architecture.embedding),
            nn.SiLU(),
        )
        width = architecture.widths[0]
        stride = architecture.stem
        kernel = _compute_stem_kernel(stride, architecture.kernel)
        padding = _compute_padding(architecture.kernel)
        self.stem = nn.Conv3d(architecture.inputs, width, kernel, stride, padding)
        self.body = _Level(architecture, 0)
        self.unstem = nn.ConvTranspose3d(width, architecture.outputs, kernel, stride, padding)

    @classmethod
    def create_untrained(cls, architecture: Architecture, seed: int = 0) -> Self:
        """Return a new network on the CPU, whose residual branches and output are all zero."""
        with torch.device("meta"):  # the layers would draw from the host's global generator
            network = cls(architecture)
        generator = torch.Generator().manual_seed(seed)
        for name, weight in network.to_empty(device="cpu").float().named_parameters():
            if name.endswith(("bias", "out.weight", "unstem.weight", "modulate.weight")):
                nn.init.zeros_(weight)
            else:
                nn.init.normal_(weight, std=weight[0].numel() ** -0.5, generator=generator)
        return network

    def forward(self, volume: Tensor, condition: Tensor) -> Tensor:
        """Return (batch, outputs, a, b, c) for `volume` and `condition` (batch,) in [0, 1]."""
        a, b, c = volume.shape[2:]
        multiples = self.architecture.padding_multiple
        pad_a, pad_b, pad_c = (
            -size % multiple for size, multiple in zip((a, b, c), multiples, strict=True)
        )
        if pad_a or pad_b or pad_c:
            volume = pad(volume, (0, pad_c, 0, pad_b, 0, pad_a))
        harmonics = torch.arange(1, _HARMONIC_COUNT + 1, device=condition.device)
        angles = condition[:, None] * harmonics * (math.pi / 2)
        embedding = self.embed(torch.cat([angles.cos(), angles.sin()], dim=1).to(volume.dtype))
        features = self.stem(volume.contiguous(memory_format=torch.channels_last_3d))
        return self.unstem(self.body(features, embedding))[:, :, :a, :b, :c]


class _Level(nn.Module):
    """The encoder and decoder at one resolution, with all coarser levels nested in `inner`."""

    def __init__(self, architecture: Architecture, level: int) -> None:
        super().__init__()
        width = architecture.widths[level]
        block_count = architecture.blocks[level]
        self.down = nn.ModuleList(_Block(architecture, level, width) for _ in range(block_count))
        self.is_bottleneck = level == len(architecture.widths) - 1
        if self.is_bottleneck:
            return
        inner_width = architecture.widths[level + 1]
        stride = architecture.get_stride(level)
        self.shrink = _build_convolution(width, inner_width, architecture.kernel, stride)
        self.inner = _Level(architecture, level + 1)
        self.grow = nn.ConvTranspose3d(
            inner_width,
            width,
            kernel_size=architecture.kernel,
            stride=stride,
            padding=_compute_padding(architecture.kernel),
            output_padding=(stride[0] - 1, stride[1] - 1, stride[2] - 1),
        )
        self.up = nn.ModuleList(_Block(architecture, level, 2 * width) for _ in range(block_count))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(x, embedding)
            skips.append(x)
        if self.is_bottleneck:
            return x
        x = self.grow(self.inner(self.shrink(x), embedding))
        for block in self.up:
            x = block(torch.cat([x, skips.pop()], dim=1), embedding)
        return x


class _Block(nn.Module):
    """A residual block modulated by the condition's embedding, then optional axial attention."""

    def __init__(self, architecture: Architecture, level: int, input_width: int) -> None:
        super().__init__()
        width = architecture.widths[level]
        self.gated = nn.Conv3d(input_width, width, 1) if architecture.gated else None
        self.merge = nn.Identity() if input_width == width else nn.Conv3d(input_width, width, 1)
        self.first = _build_convolution(input_width, width, architecture.kernel)
        self.modulate = nn.Linear(architecture.embedding, 2 * width)
        self.out = _build_convolution(width, width, architecture.kernel)
        axes = architecture.attention_axes if level >= architecture.attention_from else ()
        self.attend = nn.Sequential(*(_Attention(width, architecture.heads, axis) for axis in axes))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        if self.gated:
            hidden = self.first(x)
        else:
            hidden = _normalise_voxels(self.first(silu(_normalise_voxels(x))))
        scale, shift = self.modulate(embedding)[..., None, None, None].chunk(2, dim=1)
        hidden = silu(torch.addcmul(shift, hidden, 1 + scale))
        if self.gated:
            hidden = self.gated(x) * hidden.clamp(max=_MAX_GATE)
        return self.attend(self.merge(x) + self.out(hidden))


class _Attention(nn.Module):
    """Residual self-attention along one axis, with normalised queries and keys."""

    def __init__(self, width: int, heads: int, axis: int) -> None:
        super().__init__()
        self.heads = heads
        self.axis = axis
        self.project = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        lines = x.movedim((2 + self.axis, 1), (3, 4))  # (batch, other, other, token, channel)
        tokens = self.project(rms_norm(lines, lines.shape[-1:], eps=_NORM_EPSILON).flatten(0, 2))
        query, key, value = tokens.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query = rms_norm(query, query.shape[-1:], eps=_NORM_EPSILON)
        key = rms_norm(key, key.shape[-1:], eps=_NORM_EPSILON)
        update = self.out(
            scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        )
        return x + update.view(lines.shape).movedim((3, 4), (2 + self.axis, 1))


def _normalise_voxels(x: Tensor) -> Tensor:
    """Normalise each voxel over its channels, so that a crop behaves like the whole volume."""
    return x * (x.square().mean(dim=1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _build_convolution(
    input_width: int, output_width: int, kernel: IntTriple, stride: IntTriple | int = 1
) -> nn.Conv3d:
    return nn.Conv3d(input_width, output_width, kernel, stride, _compute_padding(kernel))


def _compute_padding(kernel: IntTriple) -> IntTriple:
    return kernel[0] // 2, kernel[1] // 2, kernel[2] // 2


def _compute_stem_kernel(stride: IntTriple, kernel: IntTriple) -> IntTriple:
    """Return the kernel size that covers one `stride` and the neighbours within `kernel`."""
    a, b, c = (step + size - 1 for step, size in zip(stride, kernel, strict=True))
    return a, b, c
