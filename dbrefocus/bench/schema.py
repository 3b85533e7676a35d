"""The fields that a comparison reads from a saved `bench` run. This module needs pydantic."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from dbrefocus.bench.sketch import SKETCH_SIZE
from dbrefocus.io.record_schema import Schema

#: A bound on magnitudes that no measurement reaches, so that squares and ratios stay finite.
_MAX_MAGNITUDE = 1e100
_Positive = Annotated[float, Field(gt=1 / _MAX_MAGNITUDE, lt=_MAX_MAGNITUDE)]
_Sketch = Annotated[list[float], Field(min_length=SKETCH_SIZE, max_length=SKETCH_SIZE)]


class StoredMachine(Schema):
    """The machine properties that must match for times to be comparable."""

    device: str
    threads: PositiveInt


class StoredRates(Schema):
    """Attainable GFLOP/s, by precision."""

    fp32: _Positive


class StoredLimits(Schema):
    """The stored `RooflineLimits`."""

    gflop_s: StoredRates


class StoredCase(Schema):
    """One row of `frames`. The fields with a default are absent from older files."""

    method: str
    transmits: PositiveInt
    family: str
    samples: Annotated[int, Field(ge=0, lt=2**31)]
    steps: NonNegativeInt
    fixed_steps: PositiveInt | None = None
    gamma: PositiveFloat | None
    network: str
    precision: str
    image: bool
    graphs: bool
    backend: str
    frames: Annotated[int, Field(gt=0, lt=2**31)]
    median_ms: _Positive
    p99_ms: _Positive
    spread_ms: NonNegativeFloat = 0.0
    correlation: Annotated[float, Field(ge=0, le=1)] | None
    nmse_db: float | None
    sketches: dict[str, _Sketch] = Field(default_factory=dict)


class StoredRun(Schema):
    """A `bench` record."""

    machine: StoredMachine
    scene: str = "paper"
    shape: list[PositiveInt]
    attainable: StoredLimits
    frames: list[StoredCase]
