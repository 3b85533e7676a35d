"""The hyperparameters that define a U-Net."""

import math
from dataclasses import dataclass

type IntTriple = tuple[int, int, int]


@dataclass(frozen=True)
class Architecture:
    """U-Net hyperparameters, stored in checkpoints. Triples follow a volume's spatial axes."""

    inputs: int  # channels
    outputs: int  # channels
    stem: IntTriple  # the stride of the first and last convolution
    kernel: IntTriple
    halvings: IntTriple  # for each axis, the number of level transitions that downsample it by 2
    widths: tuple[int, ...]  # channels at each level; the last is the bottleneck
    blocks: tuple[int, ...]  # residual blocks at each level of the encoder, and of the decoder
    attention_from: int  # the first level with axial attention, counted from 0
    attention_axes: tuple[int, ...]
    heads: int
    embedding: int  # the width of the condition's embedding
    gated: bool  # blocks multiply two branches, as a Wiener filter does, instead of normalising

    def get_stride(self, level: int) -> IntTriple:
        """Return the downsampling stride from `level` to the next level."""
        a, b, c = (2 if level < count else 1 for count in self.halvings)
        return a, b, c

    @property
    def padding_multiple(self) -> IntTriple:
        """The multiple to which each axis of a volume is padded."""
        a, b, c = (
            stride * 2**count for stride, count in zip(self.stem, self.halvings, strict=True)
        )
        return a, b, c

    def estimate_activation_bytes(self, shape: tuple[int, ...]) -> float:
        """Return the approximate float32 size of all block outputs for one volume of `shape`."""
        voxel_count = math.prod(shape) / math.prod(self.stem)
        total_bytes = 0.0
        for level, (width, count) in enumerate(zip(self.widths, self.blocks, strict=True)):
            total_bytes += 8 * voxel_count * width * count
            voxel_count /= math.prod(self.get_stride(level))
        return total_bytes
