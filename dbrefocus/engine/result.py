"""What recovering one frame returns. `Solution`, `Recovery` and `Output` extend one base class."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.interface import Illumination


@dataclass(frozen=True)
class TransmitDesignStatistics:
    """What a frame shows of its scene, as far as a `TransmitChooser` needs it."""

    illumination: Illumination
    #: (2, ...), at the illumination's pixels: the squared error that a pixel adds if nothing is
    #: known of it; and its signal-to-noise ratio for each unit of transmit intensity.
    pixel_statistics: Tensor


@dataclass(frozen=True, kw_only=True)
class FrameEstimate[Mean: Tensor | None, Scalar: Tensor | float]:
    """The fields that every result has. Tensors are on the plan's device."""

    mean: Mean  # (element, sample, receiver), in the input's kind and units
    variance: Tensor | None = None  # the same shape: the expected |mean − truth|²
    estimates: Mapping[str, Scalar] = field(default_factory=dict)  # scalars measured on the frame
    calibration: Calibration | None = None  # from `wave` and `joined`
    velocity_m_s: Tensor | None = None  # toward the probe, on the plan's `velocity_grid`
    design_statistics: TransmitDesignStatistics | None = None  # from `wave` and `joined`

    def get_common_fields(self) -> dict[str, Any]:
        """Return the fields above by name, to construct another kind of result."""
        return {common.name: getattr(self, common.name) for common in fields(FrameEstimate)}


@dataclass(frozen=True, kw_only=True)
class Recovery(FrameEstimate[Tensor, float]):
    """What a `Plan` returns for one frame."""

    method: str
    backend: str
    samples: Tensor | None = None  # (posterior sample, element, sample, receiver)
