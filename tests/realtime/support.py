"""A diverging-wave acquisition, a frame of it and a linear scanner, for the scanner's tests."""

from functools import cache

from dbrefocus import Plan, Scanner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.scenes import cysts
from dbrefocus.simulation.simulator import simulate
from tests.support import DEVICE, make_probe

DIVERGING_ACQUISITION = with_sequence(make_probe(16), "diverging", 4)


@cache
def simulate_tissue_frame():
    """Return a noiseless frame of speckle with cysts. It is cached, so do not modify it."""
    return simulate(cysts(206, depth_m=0.036, n_scatterers=3000), DIVERGING_ACQUISITION)


def create_linear_scanner(acquisition=DIVERGING_ACQUISITION, **options):
    """Return a Tikhonov scanner with a fixed `gamma`, so its output is linear in the frame."""
    return Scanner(Plan(acquisition, "tikhonov", gamma=0.1, device=DEVICE), **options)
