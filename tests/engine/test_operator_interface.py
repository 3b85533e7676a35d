"""The laws of `ScatteringOperator` for every implementation, and a second one in the engine."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, Calibration, ImageGrid, Plan
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.operators.ray.frame_operators import PatchFrameOperator
from dbrefocus.engine.operators.ray.operator import RayOperator
from dbrefocus.engine.preprocessing.pulse import PulseEstimator, compute_margin_samples
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.kernels import select_kernels
from dbrefocus.realtime.display import ImageRenderer
from dbrefocus.realtime.stream_processor import StreamOptions, StreamProcessor
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.engine.split_step import SplitStepOperator
from tests.host_reads import HostReadRecorder
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe

PROBE = make_probe(12, n_samples=40)
ACQUISITION = with_sequence(PROBE, "random", 4, seed=1)
GRID = ImageGrid(np.arange(-8, 9) * 0.25e-3, np.arange(8, 26) * 0.25e-3)
UNIFORM = replace(Calibration.from_acquisition(PROBE), slowness_size_m=np.array([0.006, 0.003]))
ABERRATED = replace(UNIFORM, slowness=np.tile(0.05 * np.sin(np.linspace(0, 20, 128)), (64, 1)))
IMPLEMENTATIONS = {
    "ray": (RayOperator, ACQUISITION, UNIFORM),
    "ray, RF": (RayOperator, with_sequence(make_probe(7, "rf", n_samples=200), "plane", 3), None),
    "ray, patches": (RayOperator, with_sequence(make_probe(80), "random", 4), None),
    "ray, map": (RayOperator, ACQUISITION, ABERRATED),
    "split-step": (SplitStepOperator, ACQUISITION, UNIFORM),
    "split-step, map": (SplitStepOperator, ACQUISITION, ABERRATED),
}
for_each_implementation = pytest.mark.parametrize("name", IMPLEMENTATIONS)


@cache
def build_operator(name):
    operator_type, acquisition, calibration = IMPLEMENTATIONS[name]
    encoding = Encoding(acquisition, select_kernels(DEVICE), compute_margin_samples(acquisition))
    estimator = PulseEstimator(encoding.fourier, encoding.kernels)
    band = estimator.build_band(estimator.make_nominal_pulse())
    operator = operator_type(
        encoding, band, calibration or Calibration.from_acquisition(acquisition)
    )
    if "patches" in name:
        assert isinstance(operator.frame_operator, PatchFrameOperator)
    return operator


def make_images(operator, count=1):
    return make_gaussian_noise(count, *operator.grid.shape).to(DEVICE)


def compute_inner_product(first, second):
    return float((first.cdouble().conj() * second).real.sum())


@for_each_implementation
def test_operator_is_linear_over_a_batch(name):
    operator = build_operator(name)
    first, second = make_images(operator, 2)
    for apply in (operator.forward, operator.scatter):
        outputs = apply(torch.stack([first, second, first - 2 * second]))
        assert compute_error_db(outputs[2], outputs[0] - 2 * outputs[1]) < -80


@for_each_implementation
def test_adjoints_satisfy_inner_product_identity(name):
    operator = build_operator(name)
    images = make_images(operator)
    for apply, apply_adjoint, scale in (
        (operator.forward, operator.adjoint, operator.encoding.fourier.bins_per_frequency),
        (operator.scatter, operator.scatter_adjoint, 1),
    ):
        outputs = apply(images)
        noise = make_gaussian_noise(*outputs.shape, seed=1, dtype=outputs.dtype).to(DEVICE)
        cotangent = outputs + outputs.std() * noise
        actual = scale * compute_inner_product(images, apply_adjoint(cotangent))
        assert actual == pytest.approx(compute_inner_product(outputs, cotangent), rel=1e-4)


@for_each_implementation
def test_multistatic_output_is_reciprocal_and_encodes_to_the_frame(name):
    operator = build_operator(name)
    encoding, images, bins = operator.encoding, make_images(operator), operator.band.bins
    spectra = operator.scatter(images)
    assert compute_error_db(spectra.mT, spectra) < -80
    expected = encoding.fourier.compute_signal(
        encoding.matrix[bins] @ spectra, encoding.acquisition.n_samples, bins
    )
    assert compute_error_db(operator.forward(images), expected) < (
        -22 if "patches" in name else -80
    )


@for_each_implementation
def test_normal_diagonal_predicts_energy_of_random_image(name):
    operator = build_operator(name)
    variance = torch.linspace(1, 4, operator.encoding.acquisition.n_samples, device=DEVICE)
    weighted_power = operator.forward(make_images(operator, 2)).abs().square() / variance[:, None]
    energy = float(weighted_power.sum()) / 2 / operator.encoding.fourier.bins_per_frequency
    diagonal = operator.compute_normal_diagonal(variance)
    assert float(diagonal.sum()) == pytest.approx(energy, rel=0.35)
    assert not diagonal[~operator.grid.field_of_view_mask].any()


@pytest.fixture
def use_split_step(monkeypatch):
    monkeypatch.setattr("dbrefocus.engine.operators.registry.RayOperator", SplitStepOperator)


@pytest.mark.usefixtures("use_split_step")
def test_split_step_operator_recovers_independently_simulated_scene():
    scene = scenes.heart(241, depth_m=0.007, n_scatterers=1000)
    frame, truth = add_noise(simulate(scene, ACQUISITION), 30), simulate(scene, PROBE)
    plan = Plan(ACQUISITION, device=DEVICE)
    result = plan(frame, samples=1)
    assert isinstance(plan.recalibration_policy.model.forward_model.operator, SplitStepOperator)
    assert correlation(result.mean, truth) > 0.93
    assert correlation(Plan(ACQUISITION, "tikhonov")(frame).mean, truth) < 0.7
    assert 0.3 < result.variance.sum() / (result.mean.cpu() - truth).abs().square().sum() < 3


@pytest.mark.usefixtures("use_split_step")
def test_new_medium_needs_no_new_model_beamformer_or_graph():
    recorder = HostReadRecorder()

    def create_processor(calibration):
        options = {"iterations": 6, "calibrate": False, "calibration": calibration}
        plan = Plan(ACQUISITION, device=recorder.kernels, **options)
        beamformer = Beamformer(PROBE, GRID, calibration=calibration, device=recorder.kernels)
        return StreamProcessor(plan, StreamOptions(), ImageRenderer(beamformer))

    operator = build_operator("split-step, map")
    values = ACQUISITION.view_frame(operator.forward(make_images(operator))[0].cpu())
    expected = create_processor(ABERRATED)(values, 0)
    processor = create_processor(UNIFORM)
    assert compute_error_db(processor(values, 0).images["image"], expected.images["image"]) > -10

    runner, uniform_medium = processor.latest_runner, processor.latest_runner.medium
    runner.medium = MediumState.from_calibration(ABERRATED, torch.device("cpu"))
    actual = processor(values, 0)
    assert processor.latest_runner is runner
    assert compute_error_db(actual.solution.mean, expected.solution.mean) < -20
    assert compute_error_db(actual.images["image"], expected.images["image"]) < -20

    request = runner.build_request(processor.create_frame(values, 0), 2)
    compute = partial(runner.computation.compute_from_values, request, values)
    records = [
        recorder.record_call(partial(compute, *medium))
        for medium in (uniform_medium, runner.medium)
    ]
    assert records[0][0] == []
    assert records[0] == records[1]
