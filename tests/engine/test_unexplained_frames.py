"""Every driver rejects a frame that the model cannot explain, and accepts valid frames."""

from unittest.mock import Mock

import h5py
import pytest
import torch

from dbrefocus import Plan, Scanner, UnexplainedFrameError
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.calibration import rejection
from dbrefocus.imaging.metrics import correlation
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe, make_spikes

PROBE = make_probe(16, n_samples=120)
ACQUISITION = with_sequence(PROBE, "random", 4, seed=3)
SCENE = scenes.heart(231, depth_m=0.021, n_scatterers=2000)
TRUTH = simulate(SCENE, PROBE)
FRAME = add_noise(simulate(SCENE, ACQUISITION), 20)
UNEXPLAINED_FRAMES = {
    "rolled": FRAME.roll(1, dims=0),
    "spikes": make_spikes(FRAME),
    "codes": add_noise(simulate(SCENE, with_sequence(PROBE, "random", 4, seed=4)), 20),
}


def make_plan(acquisition=ACQUISITION, **options):
    return Plan(acquisition, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("kind", "has_input_calibration"), [("rolled", True), ("spikes", True), ("codes", False)]
)
def test_plan_rejects_unexplained_frame_and_keeps_its_model(kind, has_input_calibration):
    calibration = make_plan()(FRAME).calibration if has_input_calibration else None
    plan = make_plan(calibration=calibration)
    expected = plan(FRAME)
    with pytest.raises(UnexplainedFrameError, match=kind):
        plan(UNEXPLAINED_FRAMES[kind])
    assert compute_error_db(plan(FRAME).mean, expected.mean) < -60


@pytest.mark.parametrize("kind", ["rolled", "spikes"])
def test_plan_rejects_unexplained_frame_where_linear_inverse_would_be_exact(kind):
    acquisition = with_sequence(PROBE, "hadamard", 16)
    plan = make_plan(acquisition)
    frame = simulate(SCENE, acquisition)
    assert compute_error_db(plan(frame).mean, TRUTH) < -60
    with pytest.raises(UnexplainedFrameError):
        plan(frame.roll(1, dims=0) if kind == "rolled" else make_spikes(frame))


@pytest.mark.parametrize(("kind", "budget_ms"), [("rolled", 1e-3), ("spikes", None)])
def test_scanner_never_reports_unexplained_frame_as_valid(kind, budget_ms):
    with Scanner(make_plan(), samples=0, budget_ms=budget_ms) as scanner:
        scanner.process(FRAME)
        expected = scanner.process(FRAME)
        outputs = []
        for _ in range(4):
            scanner.wait()
            outputs.append(scanner.process(UNEXPLAINED_FRAMES[kind]))
        scanner.wait()
        actual = scanner.process(FRAME)
    assert all(output.is_stale for output in outputs[:3])
    assert "does not explain" in outputs[3].error
    assert (actual.error, actual.is_stale) == (None, False)
    assert compute_error_db(actual.mean, expected.mean) < -60
    assert actual.white == pytest.approx(expected.white, rel=0.2)


def test_budgeted_scanner_rejects_unexplained_frame_where_linear_inverse_would_be_exact():
    acquisition = with_sequence(PROBE, "hadamard", 16)
    frame = simulate(SCENE, acquisition)
    with Scanner(make_plan(acquisition), samples=0, budget_ms=1e-3) as scanner:
        scanner.process(frame)
        outputs = []
        for _ in range(4):
            scanner.wait()
            outputs.append(scanner.process(frame.roll(1, dims=0)))
    assert all(output.is_stale or output.error for output in outputs)
    assert "does not explain" in outputs[-1].error


def test_recover_marks_only_unexplained_frames_invalid(run_cli, tmp_path):
    frames = [UNEXPLAINED_FRAMES["spikes"], FRAME, UNEXPLAINED_FRAMES["rolled"], FRAME]
    input_path = write_zea(tmp_path / "in.hdf5", ACQUISITION, frames)
    output_path = tmp_path / "out.hdf5"
    message = run_cli("recover", input_path, "-o", output_path, "--samples", 0)
    assert "frame 0: the model does not explain" in message
    assert "frame 2: the model does not explain" in message
    with h5py.File(output_path) as result:
        assert result["custom/dbrefocus/valid"][()].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("snr_db", [-15, -5])
def test_noisy_frame_is_accepted(snr_db):
    frame = add_noise(simulate(SCENE, ACQUISITION), snr_db)
    baseline = correlation(make_plan(method="tikhonov")(frame).mean, TRUTH)
    assert correlation(make_plan()(frame).mean, TRUTH) > baseline


def test_reciprocal_frame_is_accepted_although_wave_model_cannot_predict_it():
    spectrum = torch.fft.fft(TRUTH, dim=1).abs().mean(dim=(0, 2))[:, None]
    diffuse = torch.fft.ifft(make_gaussian_noise(*TRUTH.shape) * spectrum, dim=1)
    diffuse = diffuse + diffuse.transpose(0, 2)
    plan = make_plan()
    result = plan(plan.encode(diffuse))
    assert result.calibration.trust.max() < 0.5
    assert correlation(result.mean, diffuse) > 0.5


def test_single_transmit_is_accepted_although_holdout_receivers_are_unpredictable(monkeypatch):
    """Aberration shortens the coherence length, and one transmit has no reciprocity to test."""
    acquisition = with_sequence(make_probe(48, n_samples=120), "plane", 1)
    spectrum = torch.fft.fft(TRUTH, dim=1).abs().mean(dim=(0, 2))[:, None]
    independent = torch.fft.ifft(make_gaussian_noise(1, 120, 50) * spectrum, dim=1)
    frame = independent.unfold(2, 3, 1).sum(dim=3)  # coherent over three receivers
    measure_prediction = Mock(return_value=0.05)  # as on a wide array under a body wall
    monkeypatch.setattr(rejection, "_measure_model_prediction", measure_prediction)
    plan = make_plan(acquisition)
    result = plan(frame)
    measure_prediction.assert_called()
    assert correlation(plan.encode(result.mean), frame) > 0.9
