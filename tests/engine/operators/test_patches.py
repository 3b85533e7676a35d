"""The patch operators against the pairwise ones, for frames, multistatic data and images."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, Calibration, ImageGrid, Plan
from dbrefocus.engine.operators.ray.frame_operators import (
    MultistaticFrameOperator,
    PatchFrameOperator,
)
from dbrefocus.engine.operators.ray.operator import RayOperator
from dbrefocus.engine.operators.ray.patches import partition
from dbrefocus.engine.operators.ray.patches.operator import PatchOperator
from dbrefocus.engine.operators.ray.scattering import MultistaticScattering
from dbrefocus.engine.operators.ray.tables import RayTables
from dbrefocus.engine.preprocessing.pulse import PulseEstimator
from dbrefocus.engine.sequences import make_convex_array, make_linear_array, with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import make_lesion_phantom
from dbrefocus.simulation.simulator import simulate
from tests.engine.wave.test_method import (
    LATE_START_TIMES_S,
    assert_adjoint,
    build_encoding_and_tables,
    make_nonuniform_probe,
)
from tests.support import (
    DEVICE,
    compute_error_db,
    make_convex_probe,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)


@pytest.fixture
def force_patches(monkeypatch):
    """Bias the cost model so that it selects patches even for small probes."""
    monkeypatch.setattr(partition, "_MAX_COST_RATIO", 100)
    monkeypatch.setattr(partition, "_MIN_PAIRWISE_COST_NS", 0)
    monkeypatch.setattr("dbrefocus.engine.operators.ray.tables._ENCODING_NS", 1e3)


def make_element_calibration(acquisition):
    """Return a calibration with random element delays and gains."""
    delays_s, transmit_gains, receive_gains = np.random.default_rng(0).normal(
        loc=[[0], [1], [1]], scale=[[3e-8], [0.2], [0.2]], size=(3, acquisition.n_elements)
    )
    return replace(
        Calibration.from_acquisition(acquisition),
        element_delays_s=delays_s,
        transmit_gains=transmit_gains,
        receive_gains=receive_gains,
    )


def make_body_wall_calibration(acquisition):
    """Return a calibration with random element terms and a smooth random slowness map."""
    coarse_map = torch.randn(1, 1, 8, 16, generator=torch.Generator().manual_seed(0)) * 0.02
    slowness = torch.nn.functional.interpolate(coarse_map, (64, 128), mode="bicubic")[0, 0].numpy()
    return replace(
        make_element_calibration(acquisition),
        slowness=slowness,
        slowness_size_m=np.array([0.03, 0.012]),
    )


@pytest.mark.parametrize(
    ("acquisition", "make_calibration", "max_frame_error_db", "max_multistatic_error_db"),
    [
        (with_sequence(make_probe(61), "random", 3), make_element_calibration, -27, -32),
        (with_sequence(make_probe(56, "rf"), "focused", 2), make_element_calibration, -28, -32),
        (
            with_sequence(make_probe(56, "bandpass"), "diverging", 5),
            make_element_calibration,
            -25,
            -30,
        ),
        (
            replace(
                with_sequence(make_nonuniform_probe(52), "plane", 8),
                start_times_s=LATE_START_TIMES_S,
            ),
            make_element_calibration,
            -27,
            -32,
        ),
        (
            replace(with_sequence(make_convex_probe(60), "random", 1), start_times_s=[-3e-6]),
            make_element_calibration,
            -28,
            -32,
        ),
        (with_sequence(make_probe(3), "random", 2), make_element_calibration, -28, -32),
        (with_sequence(make_probe(48), "random", 3), make_body_wall_calibration, -18, -27),
    ],
    ids=["iq", "rf", "bandpass", "nonuniform_late", "convex_early", "three_elements", "body_wall"],
)
@pytest.mark.usefixtures("force_patches")
def test_patch_operators_match_pairwise_operators(
    acquisition, make_calibration, max_frame_error_db, max_multistatic_error_db
):
    encoding, nominal_tables = build_encoding_and_tables(acquisition)
    band = nominal_tables.band
    calibration = make_calibration(acquisition)
    tables = RayTables(encoding, band, calibration, nominal_tables.field_of_view)
    shape = tables.field_of_view.shape
    pairwise_scattering = MultistaticScattering.from_field_of_view(encoding, band, tables.paths)
    pairwise_scattering = pairwise_scattering.with_calibration(calibration)
    frame_operator = tables.build_frame_operator(encoding, calibration)
    scattering = tables.scattering.with_calibration(calibration)
    assert isinstance(frame_operator, PatchFrameOperator)
    assert isinstance(scattering.pair_operator, PatchOperator)
    images = make_gaussian_noise(1, *shape).to(DEVICE)

    actual = frame_operator.forward(images)
    expected = MultistaticFrameOperator(encoding, band, pairwise_scattering).forward(images)
    errors_by_depth_db = map(compute_error_db, actual.chunk(4, dim=2), expected.chunk(4, dim=2))
    assert max(errors_by_depth_db) < max_frame_error_db

    def predict_multistatic(operator):
        spectra = operator.forward(images)
        return encoding.fourier.compute_signal(spectra, encoding.multistatic.n_samples, band.bins)

    actual = predict_multistatic(scattering)
    expected = predict_multistatic(pairwise_scattering)
    assert compute_error_db(actual, expected) < max_multistatic_error_db

    assert_adjoint(frame_operator, shape, encoding.fourier.bins_per_frequency)
    assert_adjoint(scattering, shape)


@pytest.mark.parametrize(
    "array",
    [make_probe(45), make_probe(40, "rf"), make_probe(40, "bandpass"), make_convex_probe(48)],
)
@pytest.mark.parametrize("x_m", [np.linspace(-0.01, 0.01, 101), np.linspace(-0.004, 0.012, 80)])
def test_patch_beamforming_matches_pairwise_beamforming(monkeypatch, array, x_m):
    grid = ImageGrid(x_m, np.linspace(0.002, 0.034, 200))
    frame = simulate(make_small_wire_scene(), array)
    calibration = make_element_calibration(array)
    monkeypatch.setattr(partition, "_MIN_PAIRWISE_COST_NS", 0)

    def form_image(max_cost_ratio):
        monkeypatch.setattr(partition, "_MAX_COST_RATIO", max_cost_ratio)
        return Beamformer(array, grid, calibration=calibration, device=DEVICE)(frame)

    pairwise_image = form_image(max_cost_ratio=0)
    patch_image = form_image(max_cost_ratio=100)
    assert -90 < compute_error_db(pairwise_image, patch_image) < -34
    # The patches add no artefact beside a point target that a 50 dB display would show.
    assert (pairwise_image - patch_image).abs().max() < 0.02 * pairwise_image.abs().max()


@pytest.mark.parametrize(
    "array", [make_linear_array(72, 110), make_convex_array(72, 110)], ids=["linear", "convex"]
)
def test_wide_array_is_recovered_with_patches(array):
    acquisition = with_sequence(array, "random", 6)
    scene = make_lesion_phantom(205, array, 3000)
    plan = Plan(acquisition, device=DEVICE)
    result = plan(add_noise(simulate(scene, acquisition), 20))
    operator = plan.recalibration_policy.model.forward_model.operator
    assert isinstance(operator.frame_operator, PatchFrameOperator)
    assert compute_error_db(result.mean, simulate(scene, array)) < -12


def test_patch_cost_is_at_most_quadratic_in_element_count():
    def count_skeleton_pair_pixels(n_elements):
        acquisition = with_sequence(make_linear_array(n_elements, 96), "random", 4)
        encoding = Plan(acquisition).encoding
        estimator = PulseEstimator(encoding.fourier, encoding.kernels)
        band = estimator.build_band(estimator.make_nominal_pulse())
        operator = RayOperator(encoding, band, Calibration.from_acquisition(acquisition))
        slabs = operator.frame_operator.patch_operator.slabs
        return sum(
            float(slab.n_skeleton_elements.square().sum()) * slab.pixel_indices.shape[2]
            for slab in slabs
        )

    assert count_skeleton_pair_pixels(128) < 4 * count_skeleton_pair_pixels(64)


def test_batch_matches_frames_recovered_individually():
    acquisition = with_sequence(make_probe(24, n_samples=120), "random", 3)
    noiseless_frame = simulate(make_small_wire_scene(), acquisition)
    frames = [add_noise(noiseless_frame * gain, 20, seed) for seed, gain in enumerate((1, 5, 0, 2))]
    batch_plan = Plan(acquisition, device=DEVICE)
    single_frame_plan = Plan(acquisition, device=DEVICE)
    for batch in (frames[:1], frames[:2], frames[2:]):
        results = batch_plan.batch(batch, samples=1, seeds=[7] * len(batch))
        for frame, actual in zip(batch, results, strict=True):
            expected = single_frame_plan(frame, samples=1, seed=7)
            assert actual.estimates["iterations"] == expected.estimates["iterations"]
            assert (actual.samples - expected.samples).norm() <= 1e-3 * expected.samples.norm()
