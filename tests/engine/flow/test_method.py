"""The `flow` method with the bundled weights, on a short record from deep in a scene."""

import hashlib
import json
from dataclasses import replace
from functools import cache

import h5py
import numpy as np
import pytest
import torch

from dbrefocus import FlowOptions, InputError, Kernels, Plan
from dbrefocus.engine.flow.layouts import build_layout
from dbrefocus.engine.flow.prior import FlowPrior, load_weights
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.network.checkpoint import BUNDLED_WEIGHTS_DIRECTORY
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.files import read_frame, write_zea
from tests.support import DEVICE, compute_error_db, make_gaussian_noise

#: cuDNN convolves in TF32, with results that depend on the batch size.
BATCH_TOLERANCE_DB = -50 if DEVICE == "cuda" else -80
_HEART = scenes.heart(301, n_scatterers=30_000)
_IS_IN_RECORD = abs(np.linalg.norm(_HEART.positions_m, axis=1) - 0.045) < 0.012
SCENE = scenes.Scene(_HEART.positions_m[_IS_IN_RECORD], _HEART.amplitudes[_IS_IN_RECORD])
IQ_PROBE = replace(phased_array(80, 61), start_times_s=np.full(80, 52e-6))
PROBES = {
    "iq": IQ_PROBE,
    "authors": replace(
        IQ_PROBE,
        element_positions_m=IQ_PROBE.element_positions_m * 1.016,
        is_iq=False,
        n_samples=231,
        sampling_frequency_hz=15.625e6,
        demodulation_frequency_hz=3.90625e6,
    ),
    "mirrored_rf": replace(IQ_PROBE, is_iq=False, n_samples=80, sampling_frequency_hz=16e6 / 3),
    "scaled": replace(
        IQ_PROBE,
        element_positions_m=IQ_PROBE.element_positions_m[::-1] * 1.6,
        n_samples=75,
        sampling_frequency_hz=5e6,
        demodulation_frequency_hz=2.5e6,
    ),
}


@cache
def simulate_multistatic(kind):
    return simulate(SCENE, PROBES[kind].to_multistatic())


@cache
def simulate_case(kind="iq", family="random", transmit_count=24, snr_db=15):
    """Return an acquisition, its noisy frame, and the true multistatic data."""
    acquisition = with_sequence(PROBES[kind], family, transmit_count)
    frame = add_noise(simulate(SCENE, acquisition), snr_db, ramp_db=10)
    return acquisition, frame, simulate_multistatic(kind)


def make_plan(acquisition, steps=12, **options):
    return Plan(acquisition, "flow", device=DEVICE, flow=FlowOptions(steps=steps, **options))


@cache
def measure_one_sample_error_db(family):
    """Return the error of one sample from a cold start, which several tests use as a baseline."""
    acquisition, frame, truth = simulate_case("iq", family)
    return compute_error_db(make_plan(acquisition)(frame, samples=1).mean, truth)


@pytest.mark.parametrize(
    ("kind", "family", "max_error_db"),
    [(kind, "random", -12) for kind in PROBES]
    + [(kind, "diverging", -8) for kind in ("iq", "authors", "mirrored_rf")],
)
def test_result_has_input_sampling_and_units(kind, family, max_error_db):
    acquisition, frame, truth = simulate_case(kind, family)
    result = make_plan(acquisition)(frame * 3e4, samples=1)
    assert (result.method, result.mean.dtype, result.variance) == ("flow", truth.dtype, None)
    assert compute_error_db(result.mean, truth * 3e4) < max_error_db


@pytest.mark.parametrize("family", ["random", "diverging"])
def test_attenuation_with_depth_does_not_degrade_recovery(family):
    acquisition, _, _ = simulate_case("iq", family)
    baseline_error_db = measure_one_sample_error_db(family)

    record_fraction = (np.linalg.norm(SCENE.positions_m, axis=1) / 770 - 52e-6) / 0.24e-6 / 60
    scene = replace(SCENE, amplitudes=SCENE.amplitudes * 10 ** (-0.5 * record_fraction))
    attenuated_frame = add_noise(simulate(scene, acquisition), 15, ramp_db=0)
    actual = make_plan(acquisition)(attenuated_frame, samples=1).mean.cpu()
    expected = simulate(scene, acquisition.to_multistatic())
    attenuation = torch.logspace(0, -0.5, 61)[:, None]
    assert compute_error_db(actual / attenuation, expected / attenuation) < baseline_error_db + 1.5


def test_noiseless_full_hadamard_code_is_inverted():
    acquisition, frame, truth = simulate_case("iq", "hadamard", 80, np.inf)
    assert compute_error_db(make_plan(acquisition, steps=3)(frame).mean, truth) < -30


def test_variance_matches_mean_squared_error():
    acquisition, frame, truth = simulate_case()
    result = make_plan(acquisition)(frame)
    assert torch.allclose(result.mean, result.samples.mean(dim=0))
    mean_squared_error = (result.mean.cpu() - truth).abs().square().mean()
    assert 0.5 < result.variance.mean().cpu() / mean_squared_error < 2


@pytest.mark.parametrize("sampler", ["flower", "dps"])
def test_samples_depend_on_seed_and_not_on_batch_size(sampler):
    acquisition, frame, _ = simulate_case()
    batched_plan = make_plan(acquisition, sampler=sampler, steps=2)
    with torch.inference_mode():
        unbatched_plan = make_plan(acquisition, sampler=sampler, steps=2, memory_gib=1e-6)
    assert batched_plan.flow.batch_size >= 3
    assert unbatched_plan.flow.batch_size == 1
    rng_state = torch.get_rng_state()
    expected = batched_plan(frame, samples=3, seed=4).samples
    with torch.inference_mode():
        actual = unbatched_plan(frame, samples=3, seed=4).samples
        assert compute_error_db(actual, expected) < BATCH_TOLERANCE_DB
    assert compute_error_db(expected[0], expected[1]) > -20
    assert compute_error_db(batched_plan(frame, samples=1, seed=5).samples[0], expected[0]) > -20
    assert torch.equal(rng_state, torch.get_rng_state())


def test_dps_has_published_defaults_and_guidance_reduces_error():
    acquisition, frame, truth = simulate_case()
    flow = make_plan(acquisition, sampler="dps", steps=None).flow
    assert (flow.steps, flow.default_sample_count, flow.zeta) == (1000, 8, 0.35)
    guided = make_plan(acquisition, sampler="dps", zeta=8)(frame, samples=1)
    unguided = make_plan(acquisition, sampler="dps", zeta=0)(frame, samples=1)
    assert compute_error_db(guided.mean, truth) < -5
    assert compute_error_db(unguided.mean, truth) > 0


@pytest.mark.parametrize("t", [1, 0.999, 0.98, 0.02, 0.001])
def test_prior_is_bounded_at_times_rarely_seen_in_training(t):
    """An optimal denoiser's error is below both signal and noise, and its Jacobian is bounded."""
    network, domain = load_weights(BUNDLED_WEIGHTS_DIRECTORY / "small.safetensors")
    clean = simulate_multistatic("iq").transpose(0, 1)[None].contiguous()
    clean = clean / clean.std() * 2**0.5
    layout = build_layout(domain, 104 + 0.48 * torch.arange(61), clean.device)
    noisy = clean.lerp(make_gaussian_noise(*clean.shape) * 2**0.5, t).requires_grad_()
    denoised = FlowPrior(network, domain, layout, Kernels.on("cpu"))(noisy, t)
    error = (denoised - clean).detach()
    assert error.abs().square().mean() / 2 < 1.4 * min(1, (t / (1.00001 - t)) ** 2)
    assert torch.autograd.grad(denoised, noisy, error)[0].norm() < 5 * error.norm()


def test_diverged_sample_is_rejected():
    acquisition, frame, _ = simulate_case()
    with pytest.raises(InputError, match="diverged: lower zeta"):
        make_plan(acquisition, sampler="dps", steps=4, zeta=1000)(frame, samples=1)


@pytest.mark.parametrize(
    ("warm_start", "min_gain_db"), [("linear", -1), ("wave", 5), ("previous", 1)]
)
def test_warm_start_meets_gain_target(warm_start, min_gain_db):
    acquisition, frame, truth = simulate_case(transmit_count=12)
    cold_mean = make_plan(acquisition, steps=4)(frame).mean
    warm_plan = make_plan(acquisition, steps=4, warm_start=warm_start)
    if warm_start == "previous":
        assert torch.equal(warm_plan(frame).mean, cold_mean)
    warm_error_db = compute_error_db(warm_plan(frame, seed=1).mean, truth)
    assert warm_error_db < compute_error_db(cold_mean, truth) - min_gain_db


@pytest.mark.parametrize(
    "make_previous_frame", [torch.neg, lambda frame: frame.roll(9, dims=1), torch.zeros_like]
)
def test_mismatched_previous_frame_does_not_degrade_recovery(make_previous_frame):
    acquisition, frame, truth = simulate_case()
    warm_plan = make_plan(acquisition, warm_start="previous")
    warm_plan(make_previous_frame(frame), samples=1)
    warm_mean = warm_plan(frame, samples=1, seed=1).mean
    assert compute_error_db(warm_mean, truth) < measure_one_sample_error_db("random") + 0.5


@pytest.mark.parametrize("family", ["random", "focused"])
def test_all_zero_frame_gives_zero_mean(family):
    acquisition = with_sequence(IQ_PROBE, family, 2)
    frame = torch.zeros(acquisition.frame_shape, dtype=torch.cfloat)
    assert make_plan(acquisition, steps=2)(frame).mean.abs().max() < 1e-10


@pytest.mark.parametrize(
    "probe",
    [
        phased_array(64, 64),
        replace(IQ_PROBE, demodulation_frequency_hz=2.5e6),
        replace(IQ_PROBE, element_positions_m=np.roll(IQ_PROBE.element_positions_m, 1, axis=0)),
    ],
)
def test_unsupported_probe_error_suggests_wave_or_train(probe):
    with pytest.raises(InputError, match=r"trained for 80 elements .* wave .* train"):
        Plan(probe, "flow")


@pytest.mark.parametrize(
    "options",
    [{"sampler": "ddim"}, {"steps": 0}, {"zeta": 1}, {"warm_start": "hot"}, {"memory_gib": 0}],
)
def test_invalid_flow_options_are_rejected(options):
    with pytest.raises(InputError):
        FlowOptions(**options)


def test_recover_stores_variance_and_settings(run_cli, tmp_path):
    acquisition, frame, truth = simulate_case("authors")
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame])
    output_path = tmp_path / "out.hdf5"
    assert run_cli("recover", input_path, "-o", output_path, "--method", "flow", "--steps", 8) == 0
    assert compute_error_db(read_frame(output_path), truth) < -7
    with h5py.File(output_path) as file:
        settings = json.loads(file["custom/dbrefocus/settings"][()])
        assert file["custom/dbrefocus/variance"].shape == (1, *truth.shape)
    assert [settings[key] for key in ("sampler", "steps", "samples")] == ["flower", 8, 2]
    weights_path = BUNDLED_WEIGHTS_DIRECTORY / settings["weights"]
    assert settings["weights_sha256"] == hashlib.sha256(weights_path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", 4], "apply to flow, not to wave"),
        (["--weights", "any.safetensors"], "apply to flow and joined, not to wave"),
        (["--method", "dps"], "--method flow --sampler dps"),
        (["--method", "flow", "--weights", "absent.safetensors"], "no such file"),
        (
            ["--method", "flow", "--weights", BUNDLED_WEIGHTS_DIRECTORY / "joined.safetensors"],
            "not a flow prior",
        ),
    ],
)
def test_recover_rejects_incompatible_options(run_cli, tmp_path, options, message):
    acquisition, frame, _ = simulate_case()
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame])
    assert message in run_cli("recover", input_path, "-o", tmp_path / "out.hdf5", *options)
    assert list(tmp_path.iterdir()) == [input_path]
