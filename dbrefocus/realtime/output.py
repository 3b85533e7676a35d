"""What a `Scanner` returns for one frame."""

from dataclasses import dataclass

from torch import Tensor

from dbrefocus.engine.result import FrameEstimate


@dataclass(frozen=True, kw_only=True)
class Output(FrameEstimate[Tensor | None, float]):
    """The tensors are on the scanner's device, complete, and the caller's to keep.

    A bad frame has an `error` and no tensors.
    """

    index: int  # counts every frame that was submitted, dropped or not
    backend: str
    latency_s: float  # since the frame was submitted, time in the queue included
    error: str | None = None
    mean: Tensor | None = None
    image: Tensor | None = None  # (row, column), complex
    white: float | None = None  # the magnitude of `image` that is shown as 0 dB
    bmode_db: Tensor | None = None  # (row, column)
    uncertainty_db: Tensor | None = None  # the image's expected error, on the same scale
    steps: int = 0  # of the solver or the sampler; 0 for a linear inverse
    is_stale: bool = False  # the frame ran under a model that does not suit it, or a fallback
    is_pulse_stale: bool = False  # the reason is that its pulse has changed
    has_contact: bool | None = None  # echoes return from beyond the ring-down; None if unmeasured
