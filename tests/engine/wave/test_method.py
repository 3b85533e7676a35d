"""The wave method on small probes. `bench/test_quality.py` has the targets at the paper's size."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from dbrefocus import InputError, Plan, kernels
from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.tables import RayTables
from dbrefocus.engine.preprocessing.noise import estimate_noise
from dbrefocus.engine.preprocessing.pulse import PulseEstimator, compute_margin_samples
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.solver.descent import SubspaceDescent
from dbrefocus.imaging.metrics import correlation
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_heart_scene,
    make_small_wire_scene,
)

LATE_START_TIMES_S = np.linspace(12e-6, 14e-6, 8)


def recover_scene(acquisition, scene, snr_db=10):
    """Return the recovery of a noisy frame of `scene`, and the true multistatic data."""
    frame = add_noise(simulate(scene, acquisition), snr_db)
    result = Plan(acquisition, device=DEVICE)(frame)
    return result, simulate(scene, acquisition.to_multistatic())


@cache
def simulate_four_transmit_case():
    """Return the acquisition, the noiseless frame, the noisy frame and the multistatic data."""
    acquisition = with_sequence(make_probe(24), "random", 4)
    noiseless_frame = simulate(make_small_heart_scene(), acquisition)
    truth = simulate(make_small_heart_scene(), make_probe(24))
    return acquisition, noiseless_frame, add_noise(noiseless_frame), truth


def make_nonuniform_probe(n_elements):
    """Return an off-centre probe with a jittered pitch, which has no mirror symmetry."""
    positions_m = make_probe(n_elements).element_positions_m
    positions_m[:, 0] += 2e-3 + np.random.default_rng(0).normal(0, 3e-5, n_elements)
    return make_probe(n_elements, element_positions_m=positions_m)


def build_encoding_and_tables(acquisition):
    """Return the encoding, and the ray tables for the pulse of a simulated frame."""
    margin_samples = compute_margin_samples(acquisition)
    encoding = Encoding(acquisition, kernels.select_kernels(DEVICE), margin_samples)
    frame = simulate(make_small_wire_scene(), acquisition).to(DEVICE) * 1e5
    estimator = PulseEstimator(encoding.fourier, encoding.kernels)
    pulse = estimator(frame, torch.zeros(acquisition.n_samples, device=DEVICE))
    calibration = Calibration.from_acquisition(acquisition)
    return encoding, RayTables(encoding, estimator.build_band(pulse), calibration)


def assert_adjoint(operator, shape, weight=1):
    """Assert ⟨Ax, y⟩ = weight·⟨x, Aᴴy⟩ for random images x of `shape`."""
    images = make_gaussian_noise(3, *shape, seed=1).to(DEVICE)
    outputs = operator.forward(images)
    noise = make_gaussian_noise(*outputs.shape, seed=2, dtype=outputs.dtype).to(DEVICE)
    test_vectors = outputs + outputs.std() * noise
    range_product = (outputs.conj() * test_vectors).sum()
    domain_product = (images.conj() * operator.adjoint(test_vectors)).sum()
    if not outputs.is_complex():
        domain_product = domain_product.real
    assert compute_error_db(range_product, weight * domain_product) < -90


@pytest.mark.parametrize(
    "array", [make_probe(7), make_probe(10, "bandpass"), make_nonuniform_probe(6)]
)
def test_scattering_satisfies_adjoint_identity(array):
    _, tables = build_encoding_and_tables(array)
    assert_adjoint(tables.scattering, tables.field_of_view.shape)


def test_descent_converges_to_exact_posterior_mean():
    matrix = make_gaussian_noise(30, 12)
    frames = make_gaussian_noise(2, 1, 30, 1, seed=1)
    weight = torch.linspace(0.2, 3, 30)[:, None]
    variance = torch.logspace(-2, 1, 12)[None]
    descent = SubspaceDescent(
        kernels.select_kernels(), frames, variance.shape, 1.0, lambda residual: weight * residual
    )
    for _ in range(24):
        direction = (matrix.mH @ (weight * descent.residuals))[..., 0] - descent.images / variance
        descent.step(direction, matrix @ direction[..., None], variance)
    normal_matrix = matrix.mH @ (weight * matrix) + (1 / variance[0]).diag()
    expected = torch.linalg.solve(normal_matrix, matrix.mH @ (weight * frames))
    assert compute_error_db(descent.images, expected[..., 0]) < -60


def test_noise_variance_is_estimated_by_depth():
    acquisition, noiseless_frame, frame, _ = simulate_four_transmit_case()
    estimate = estimate_noise(Encoding(acquisition, kernels.select_kernels()), frame)
    actual = estimate.noise_variance * estimate.scale**2
    expected = (frame - noiseless_frame).abs().square().mean(dim=(0, 2))
    ratios = actual.view(8, -1).sum(dim=1) / expected.view(8, -1).sum(dim=1)
    assert ratios.log10().abs().max() < 0.25


@pytest.mark.parametrize(
    ("acquisition", "snr_db", "max_error_db"),
    [
        (with_sequence(make_probe(), "random", 4), 10, -12),
        (with_sequence(make_probe(), "random", 12), math.inf, -27),
        (with_sequence(make_probe(), "focused", 32), -10, -7),
        (with_sequence(make_probe(24, "rf"), "hadamard", 4), 10, -12),
        (with_sequence(make_probe(24, "bandpass"), "diverging", 4), 10, -11),
        (with_sequence(make_nonuniform_probe(21), "random", 4), 10, -12),
        (
            replace(with_sequence(make_probe(), "plane", 8), start_times_s=LATE_START_TIMES_S),
            20,
            -13,
        ),
        (
            replace(with_sequence(make_probe(), "diverging", 4), start_times_s=np.full(4, -3e-6)),
            10,
            -11,
        ),
    ],
    ids=["iq", "noiseless", "noisy", "rf", "bandpass", "nonuniform", "late", "early"],
)
def test_phased_array_recovery_meets_error_target(acquisition, snr_db, max_error_db):
    result, truth = recover_scene(acquisition, make_small_heart_scene(), snr_db)
    assert compute_error_db(result.mean, truth) < max_error_db


def test_linear_array_recovers_echoes_at_aperture_edges():
    element_positions_m = make_probe(48).element_positions_m * 1.54
    array = make_probe(48, element_positions_m=element_positions_m, n_samples=120)
    rng = np.random.default_rng(203)
    positions_m = rng.uniform([-0.011, 0, 0.003], [0.011, 0, 0.018], (4000, 3))
    scene = Scene(positions_m, rng.standard_normal(4000) * positions_m[:, 2] ** 1.5)
    result, truth = recover_scene(with_sequence(array, "random", 4), scene)
    assert compute_error_db(result.mean, truth) < -12
    assert compute_error_db(result.mean[:4, :, :4], truth[:4, :, :4]) < -8


def test_attenuated_depths_are_recovered_without_time_gain():
    scene = make_small_heart_scene()
    scene = replace(scene, amplitudes=scene.amplitudes / (scene.positions_m**2).sum(axis=1))
    result, truth = recover_scene(with_sequence(make_probe(), "random", 4), scene, math.inf)
    assert compute_error_db(result.mean[:, 140:], truth[:, 140:]) < -14


def test_more_iterations_do_not_increase_error():
    acquisition, _, frame, truth = simulate_four_transmit_case()
    short_fit = Plan(acquisition, iterations=13, device=DEVICE)(frame).mean
    long_fit = Plan(acquisition, iterations=60, device=DEVICE)(frame).mean
    assert compute_error_db(long_fit, truth) < compute_error_db(short_fit, truth) + 0.3


@pytest.mark.parametrize("family", ["hadamard", "random", "focused"])
def test_noiseless_full_sequence_is_recovered_exactly(family):
    acquisition = with_sequence(make_probe(), family, 32)
    result, truth = recover_scene(acquisition, make_small_heart_scene(), math.inf)
    assert compute_error_db(result.mean, truth) < -40


@pytest.mark.parametrize("family", ["hadamard", "random"])
@pytest.mark.parametrize("kind", ["iq", "rf"])
@pytest.mark.parametrize("content", ["white", "coloured", "weak elements"])
def test_full_rank_unphysical_data_are_recovered_exactly(content, kind, family):
    plan = Plan(with_sequence(make_probe(16, kind), family, 16), device=DEVICE)
    truth = make_gaussian_noise(*plan.multistatic.frame_shape, dtype=plan.multistatic.dtype)
    if content == "coloured":
        truth = truth + 0.7 * truth.roll(1, dims=1)
    if content == "weak elements":
        transmit_gains = torch.logspace(0, -1, 16)[:, None, None]
        truth = simulate(make_small_wire_scene(), plan.multistatic) * transmit_gains
        truth = add_noise(truth, 35, ramp_db=0)
    assert compute_error_db(plan(plan.encoding.forward(truth.to(DEVICE))).mean, truth) < -40


@pytest.mark.parametrize(("calibrate", "max_error_db"), [(False, -35), (True, -30)])
def test_result_reproduces_frame_despite_wrong_sound_speed(calibrate, max_error_db):
    acquisition, frame, _, _ = simulate_four_transmit_case()
    plan = Plan(replace(acquisition, sound_speed_m_s=2500), device=DEVICE, calibrate=calibrate)
    assert compute_error_db(plan.encoding.forward(plan(frame).mean), frame) < max_error_db


def test_variance_matches_squared_error_and_sample_variance():
    acquisition, _, frame, truth = simulate_four_transmit_case()
    plan = Plan(acquisition, device=DEVICE)
    result = plan(frame, samples=5, seed=1)
    squared_error = (result.mean.cpu() - truth).abs().square()
    assert result.samples.shape == (5, *truth.shape)
    depth_bands = zip(result.variance.chunk(5, 1), squared_error.chunk(5, 1), strict=True)
    for band_variance, band_squared_error in depth_bands:
        assert 0.5 < float(band_variance.mean()) / band_squared_error.mean() < 2
    sample_variance = result.samples.var(dim=0).mean()
    assert float(sample_variance) == pytest.approx(float(result.variance.mean()), rel=0.15)
    assert compute_error_db(plan(frame, samples=5, seed=1).samples, result.samples) < -50
    assert compute_error_db(plan(frame, samples=5, seed=2).samples, result.samples) > -25


@pytest.mark.parametrize("gain", [1e-12, 3e12])
def test_result_is_invariant_to_frame_scale(gain):
    acquisition, _, frame, _ = simulate_four_transmit_case()
    means = [Plan(acquisition, device=DEVICE)(frame * scale).mean / scale for scale in (1, gain)]
    assert compute_error_db(*means) < -45


def test_plan_handles_all_zero_frame_and_pulse_change():
    acquisition, _, frame, truth = simulate_four_transmit_case()
    plan = Plan(acquisition, device=DEVICE)
    zero_result = plan(torch.zeros_like(frame), samples=1)
    assert not zero_result.mean.any()
    assert zero_result.variance.max() < 1e-6
    plan(simulate(make_small_wire_scene(), acquisition, center_frequency_hz=3e6, pulse_cycles=10))
    assert correlation(plan(frame).mean, truth) > 0.96


@pytest.mark.parametrize("pair_cost_ns", [0, 100], ids=["pairwise", "patches"])
def test_float64_default_dtype_does_not_change_result(monkeypatch, pair_cost_ns):
    monkeypatch.setattr("dbrefocus.engine.operators.ray.patches.partition._PAIR_NS", pair_cost_ns)
    acquisition, _, frame, _ = simulate_four_transmit_case()
    expected = Plan(acquisition, device=DEVICE)(frame, samples=1)
    torch.set_default_dtype(torch.float64)
    try:
        actual = Plan(acquisition, device=DEVICE)(frame.numpy().astype(complex), samples=1)
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual.mean.dtype == torch.cfloat
    assert compute_error_db(actual.samples, expected.samples) < -45


def test_record_that_ends_before_transmit_is_rejected():
    acquisition, _, frame, _ = simulate_four_transmit_case()
    with pytest.raises(InputError, match="no echo can reach"):
        Plan(replace(acquisition, start_times_s=np.full(4, -1e-4)))(frame)


def test_recovery_has_no_side_effects_and_reports_monotonic_progress():
    acquisition, _, frame, _ = simulate_four_transmit_case()
    rng_state = torch.get_rng_state()
    thread_count = torch.get_num_threads()
    original_frame = frame.clone()
    fractions = []
    Plan(acquisition, device=DEVICE)(frame, samples=3, progress=fractions.append)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert torch.get_num_threads() == thread_count
    assert torch.equal(frame, original_frame)
    assert fractions == sorted(fractions)
    assert len(fractions) > 10
    assert fractions[-1] == 1
