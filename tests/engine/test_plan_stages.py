"""Planning, calibrating and solving are separate stages, and a calibration is reusable."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch

from dbrefocus import Calibration, FlowOptions, InputError, Plan, Scanner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.calibration import procedure
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.engine.runtime.test_graphs import SHORT_RECORD_PROBE
from tests.engine.wave.test_calibration import (
    ACQUISITION,
    PROBE,
    compute_detrended_rms_ns,
    simulate_noisy_case,
    simulate_phase_screen_case,
    simulate_unaberrated_case,
)
from tests.files import RAW_DATA_KEY, write_zea
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe

NOMINAL_CALIBRATION = Calibration.from_acquisition(PROBE)


def test_calibrate_and_solve_do_not_mutate_plan():
    plan = Plan(ACQUISITION, device=DEVICE)
    unaberrated_frame, _ = simulate_unaberrated_case()
    frame, _ = simulate_phase_screen_case()
    model = plan.calibrate(frame)
    assert compute_detrended_rms_ns(model.calibration.element_delays_s) > 20
    expected = plan.solve(frame, model, samples=1, seed=3).samples
    # `solve` keeps the model even for a frame that it does not fit.
    assert plan.solve(unaberrated_frame, model).calibration is model.calibration
    assert plan.recalibration_policy.model is None
    assert compute_error_db(plan.solve(frame, model, samples=1, seed=3).samples, expected) < -60
    assert compute_error_db(plan(frame, samples=1, seed=3).samples, expected) < -60


@pytest.mark.parametrize(
    ("acquisition", "options"),
    [
        (with_sequence(make_probe(8), "plane", 8), {"method": "tikhonov"}),
        (with_sequence(make_probe(8), "hadamard", 8), {}),
        (
            with_sequence(SHORT_RECORD_PROBE, "random", 4),
            {"method": "flow", "flow": FlowOptions(steps=1)},
        ),
    ],
    ids=["tikhonov", "exact", "flow"],
)
def test_calibrate_then_solve_matches_call_for_every_method(acquisition, options):
    plan = Plan(acquisition, device=DEVICE, **options)
    frame = make_gaussian_noise(*acquisition.frame_shape)
    model = plan.calibrate(frame)
    assert compute_error_db(plan.solve(frame, model).mean, plan(frame).mean) < -60
    with pytest.raises(InputError, match="this plan's calibrate"):
        Plan(acquisition, device=DEVICE, **options).solve(frame, model)


def test_calibrate_rejects_all_zero_frame():
    with pytest.raises(InputError, match="silent"):
        Plan(ACQUISITION, device=DEVICE).calibrate(0 * simulate_unaberrated_case()[0])


def test_input_calibration_skips_search_and_is_never_replaced(run_cli, tmp_path, monkeypatch):
    frame, truth = simulate_phase_screen_case()
    expected = Plan(ACQUISITION, device=DEVICE)(frame)
    input_path = write_zea(tmp_path / "in.hdf5", ACQUISITION, [frame])
    searched_path = tmp_path / "searched.hdf5"
    reused_path = tmp_path / "reused.hdf5"
    assert run_cli("recover", input_path, "-o", searched_path) == 0
    monkeypatch.delattr(procedure, "select_forward_model")  # any further search raises NameError

    plan = Plan(ACQUISITION, device=DEVICE, calibration=expected.calibration)
    assert compute_error_db(plan(frame).mean, expected.mean) < -60
    unaberrated_result = plan(simulate_unaberrated_case()[0])
    assert compute_detrended_rms_ns(unaberrated_result.calibration.element_delays_s) > 20

    assert run_cli("recover", input_path, "-o", reused_path, "--calibration", searched_path) == 0
    with h5py.File(searched_path) as searched, h5py.File(reused_path) as reused:
        assert compute_error_db(reused[RAW_DATA_KEY][()], searched[RAW_DATA_KEY][()]) < -50
    with open_recording(searched_path) as recording:
        plan = Plan(ACQUISITION, device=DEVICE, calibration=recording.calibration(0))
    assert compute_error_db(plan(frame).mean, truth) < -13

    message = run_cli("recover", input_path, "-o", searched_path, "--calibration", input_path)
    assert "holds no calibration" in message


@pytest.mark.parametrize(
    ("calibration", "method", "message"),
    [
        (Calibration.from_acquisition(make_probe(16)), "wave", "probe of 32 elements"),
        (replace(NOMINAL_CALIBRATION, sound_speed_m_s=1.54), "wave", "from 100 to"),
        (replace(NOMINAL_CALIBRATION, receive_gains=[np.nan] * 32), "wave", "not finite"),
        ("out.hdf5", "wave", "must be a Calibration"),
        (NOMINAL_CALIBRATION, "tsvd", "not to tsvd"),
    ],
)
def test_plan_rejects_inapplicable_calibration(calibration, method, message):
    with pytest.raises(InputError, match=message):
        Plan(ACQUISITION, method, calibration=calibration)


def test_plans_that_share_tables_run_concurrently():
    def get_tables(plan):
        return plan.recalibration_policy.model.forward_model.operator.tables

    other_sequence = with_sequence(PROBE, "random", 8, seed=1)
    frames = simulate_unaberrated_case()[0], simulate_noisy_case(other_sequence)[0]
    first_plan = Plan(ACQUISITION, device=DEVICE)
    first_plan(frames[0])
    plans = first_plan, first_plan.with_sequence(other_sequence)
    assert get_tables(plans[0]) is get_tables(plans[1])
    expected = [plan(frame).mean for plan, frame in zip(plans, frames, strict=True)]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            actual = pool.map(lambda plan, frame: plan(frame).mean, plans, frames)
            assert max(map(compute_error_db, actual, expected)) < -60


def test_max_delay_persists_after_depth_change():
    deeper_sequence = with_sequence(make_probe(32), "random", 4)
    plan = Plan(ACQUISITION, max_delay_s=4e-6).with_sequence(deeper_sequence)
    assert plan.encoding.lag_range == (0, 4e-6 * deeper_sequence.sampling_frequency_hz)


def test_scanner_estimates_pulse_delay_without_time_gain():
    element_positions_m = make_probe(64).element_positions_m * 1.3
    array = make_probe(64, element_positions_m=element_positions_m, n_samples=150)
    acquisition = replace(with_sequence(array, "plane", 1), delays_s=np.zeros((1, 64)))
    rng = np.random.default_rng(1)
    wire_depths_m = np.array([5, 9, 13, 17, 21]) * 1e-3
    speckle_positions_m = rng.uniform([-0.01, 0, 0.002], [0.01, 0, 0.026], (1500, 3))
    positions_m = np.r_[np.outer(wire_depths_m, [0, 0, 1]), speckle_positions_m]
    amplitudes = np.r_[np.ones(5), 0.01 * rng.standard_normal(1500)] * positions_m[:, 2]
    frame = simulate(Scene(positions_m, amplitudes), replace(acquisition, pulse_delay_s=2.6e-6))
    frame = add_noise(frame, 30, ramp_db=0) * torch.logspace(0, -45 / 20, 150)[:, None]
    with Scanner(Plan(acquisition, device=DEVICE, iterations=9), samples=0) as scanner:
        output = scanner.process(frame)
    assert output.calibration.pulse_delay_s == pytest.approx(2.6e-6, abs=0.3e-6)
    is_shallow = scanner.grid.z_m < 7.5e-3
    peak_depth_m = scanner.grid.z_m[output.bmode_db.cpu()[is_shallow].amax(dim=1).argmax()]
    assert float(peak_depth_m) == pytest.approx(5e-3, abs=0.3e-3)
