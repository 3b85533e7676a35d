"""The one place that names an implementation of `ScatteringOperator`."""

from dbrefocus.engine.operators.interface import ScatteringOperator
from dbrefocus.engine.operators.ray.operator import RayOperator


def get_operator_type() -> type[ScatteringOperator]:
    """Return the model of propagation that the wave method and `Beamformer` use."""
    return RayOperator
