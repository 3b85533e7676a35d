"""The `joined` method with the bundled weights, on a smaller probe than they were trained for."""

import pytest

from dbrefocus import Plan
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.solver.fit import HOOK_ITERATION_COUNT
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.support import DEVICE, compute_error_db, make_probe, make_small_heart_scene


@pytest.mark.parametrize(
    ("kind", "family"), [("iq", "random"), ("rf", "focused"), ("iq", "focused")]
)
def test_joined_outperforms_wave_at_equal_iteration_count(kind, family):
    acquisition = with_sequence(make_probe(24, kind), family, 2)
    frame = add_noise(simulate(make_small_heart_scene(), acquisition))
    truth = simulate(make_small_heart_scene(), acquisition.to_multistatic())

    def make_plan(method, **options):
        return Plan(acquisition, method, device=DEVICE, calibrate=False, **options)

    joined = make_plan("joined")(frame, samples=2)
    iteration_count = int(joined.estimates["iterations"])
    converged_iteration_count = make_plan("wave")(frame).estimates["iterations"]
    assert iteration_count == converged_iteration_count + HOOK_ITERATION_COUNT

    wave_mean = make_plan("wave", iterations=iteration_count)(frame).mean
    fixed_count_mean = make_plan("joined", iterations=iteration_count)(frame).mean
    assert compute_error_db(fixed_count_mean, joined.mean) < -60
    assert compute_error_db(joined.mean, truth) < compute_error_db(wave_mean, truth)
    mean_squared_error = (joined.mean.cpu() - truth).abs().square().mean()
    assert 0.5 < joined.variance.mean().cpu() / mean_squared_error < 2
