"""The prior's variance map and `trust`, where the data are uninformative or fit poorly."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import Calibration, Kernels, Plan
from dbrefocus.engine.operators.ray.sensitivity import Sensitivity
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.solver import variance_map
from dbrefocus.evaluation.uncertainty import compute_uncertainty_scores
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.metrics import correlation
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.engine.wave.test_method import build_encoding_and_tables
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe

SPECKLE_SCENE = scenes.cysts(208, depth_m=0.036, n_scatterers=5000)


def make_reciprocal_clutter(reference, seed):
    """Return reciprocal noise with the shape and spectrum of `reference`, and no wavefronts."""
    spectrum = torch.fft.fft(reference, dim=1).abs().square().mean(dim=(0, 2)).sqrt()[:, None]
    noise = torch.fft.ifft(make_gaussian_noise(*reference.shape, seed=seed) * spectrum, dim=1)
    return (noise + noise.transpose(0, 2)) / 2**0.5


def test_only_unresolved_region_inherits_surrounding_variance():
    variance = torch.ones(90, 90)
    precision = torch.full((90, 90), 1e6)
    image = make_gaussian_noise(90, 90)
    image[15:30, 30:60] = image[60:75, 30:60] = 0
    precision[15:30, 30:60] = 1e-6
    for _ in range(10):
        variance = variance_map.refine_variance(
            Kernels.on("cpu"), variance, image.abs() ** 2, precision, torch.ones(())
        )
    assert float(variance[22, 45]) == pytest.approx(1, rel=0.3)
    assert variance[67, 45] < 0.01


@pytest.mark.parametrize("family", ["random", "focused", "plane"])
def test_normal_diagonal_matches_monte_carlo_estimate(family):
    acquisition = with_sequence(make_probe(24), family, 3)
    encoding, tables = build_encoding_and_tables(acquisition)
    sensitivity = Sensitivity(encoding, tables.band, tables.field_of_view)
    operator = tables.build_frame_operator(encoding, Calibration.from_acquisition(acquisition))
    variance = torch.logspace(0, 2, 200, device=DEVICE)
    noise = make_gaussian_noise(64, *acquisition.frame_shape).to(DEVICE)
    expected = operator.adjoint(noise * variance.rsqrt()[:, None]).abs().square().mean(0)
    actual = sensitivity.compute_normal_diagonal(variance)
    ratios = (actual / expected)[sensitivity.grid.field_of_view_mask]
    assert ratios.quantile(0.1) > 0.75
    assert ratios.quantile(0.8) < 1.35


def test_intervals_have_nominal_coverage_with_two_focused_beams():
    acquisition = with_sequence(make_probe(48), "focused", 2)
    plan = Plan(acquisition, device=DEVICE)
    truth = simulate(SPECKLE_SCENE, make_probe(48))
    result = plan(add_noise(simulate(SPECKLE_SCENE, acquisition)), samples=4)
    scores = compute_uncertainty_scores(Beamformer(plan.multistatic, device=DEVICE), result, truth)
    assert 0.85 <= scores["coverage_90"] <= 0.95


def test_near_field_misfit_does_not_suppress_attenuated_depths():
    plan = Plan(with_sequence(make_probe(), "random", 8), device=DEVICE)
    speckle = simulate(SPECKLE_SCENE, make_probe())
    attenuation = torch.logspace(0, -2.5, 200)[:, None]
    truth = (speckle + 0.2 * make_reciprocal_clutter(speckle, 1)) * attenuation
    mean = plan(plan.encoding.forward(truth.to(DEVICE))).mean
    assert compute_error_db(mean[:, 150:], truth[:, 150:]) < -9


@pytest.mark.parametrize(
    ("clutter_gain", "min_trust", "max_trust"), [(0, 0.99, 1), (1, 0.4, 0.75), (3, 0, 0.35)]
)
def test_trust_approximates_explained_energy_fraction(clutter_gain, min_trust, max_trust):
    plan = Plan(with_sequence(make_probe(), "random", 8), device=DEVICE)
    speckle = simulate(SPECKLE_SCENE, make_probe())
    truth = speckle + clutter_gain * make_reciprocal_clutter(speckle, 2)
    result = plan(add_noise(plan.encoding.forward(truth.to(DEVICE)), 20))
    assert min_trust <= np.median(result.calibration.trust) <= max_trust


@pytest.mark.parametrize(("family", "transmit_count"), [("random", 4), ("diverging", 6)])
def test_surface_wave_is_recovered_as_toeplitz_component(family, transmit_count):
    array = replace(make_probe(), n_samples=140)
    element_offsets = (torch.arange(32)[:, None] - torch.arange(32)).abs()[:, None]
    time_s = torch.arange(140)[:, None] / array.sampling_frequency_hz
    arrival_s = 4e-6 + element_offsets * 0.25e-3 / 500
    log_envelope = -(((time_s - arrival_s) / 3e-7) ** 2)
    surface_wave = torch.exp(log_envelope - 2j * torch.pi * 4e6 * arrival_s)
    speckle = simulate(SPECKLE_SCENE, array)
    truth = speckle + surface_wave * speckle.norm() / surface_wave.norm()
    plan = Plan(with_sequence(array, family, transmit_count), device=DEVICE)
    frame = plan.encoding.forward(truth.to(DEVICE))
    result = plan(add_noise(frame, 30))
    uncalibrated = Plan(plan.acquisition, device=DEVICE, calibrate=False)(frame)
    assert result.calibration.layering > 0.1
    assert correlation(result.mean, truth) > correlation(uncalibrated.mean, truth) + 0.03
