"""The extension API: public operators, and custom hooks, networks and kernels."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import (
    Beamformer,
    Calibration,
    DivergedError,
    FlowOptions,
    ImageGrid,
    InputError,
    Kernels,
    Plan,
    Scanner,
    verify_kernels,
)
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.kernels import KERNEL_NAMES, reference
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import ElementErrors, simulate
from dbrefocus.verify import run as verify_run
from tests.engine.runtime.test_graphs import SHORT_RECORD_PROBE
from tests.engine.wave.test_calibration import ACQUISITION as PHASE_SCREEN_ACQUISITION
from tests.engine.wave.test_calibration import SCENE, simulate_phase_screen_case
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

ACQUISITION = with_sequence(make_probe(8), "random", 3)
FRAME = add_noise(simulate(make_small_wire_scene(), ACQUISITION), 20)


def make_custom_flow_plan(sampler="flower", acquisition=ACQUISITION, steps=8, **network):
    """Return a `flow` plan whose prior is the `denoiser` or `velocity` in `network`."""
    return Plan(acquisition, "flow", device=DEVICE, flow=FlowOptions(sampler, steps, **network))


def denoise_white_gaussian(x, t):
    """Return the optimal denoiser's output for a white Gaussian prior of unit variance."""
    return x * ((1 - t) / ((1 - t) ** 2 + t**2))[:, None, None, None]


def assert_adjoint_and_gradients(operator):
    """Check batching, NumPy input, the adjoint identity, and first and second derivatives."""
    domain = operator.domain
    x = make_gaussian_noise(2, 1, *domain.shape, dtype=domain.dtype).to(DEVICE).requires_grad_()
    output = operator(x)
    assert output.shape == (2, 1, *operator.range.shape)
    numpy_output = operator(x[1, 0].detach().cpu().numpy())
    assert compute_error_db(numpy_output, output[1, 0].detach()) < -80

    noise = make_gaussian_noise(*output.shape, dtype=output.dtype).to(DEVICE)
    y = (output.detach() + output.detach().std() * noise).requires_grad_()
    range_product = (output.conj() * y).real.sum()
    adjoint_output = operator.adjoint(y).detach()
    domain_product = (x.detach().conj() * adjoint_output).real.sum()
    assert compute_error_db(range_product.detach(), domain_product) < -80

    (gradient,) = torch.autograd.grad(range_product, x, create_graph=True)
    assert compute_error_db(gradient.detach(), adjoint_output) < -80
    (second_derivative,) = torch.autograd.grad((gradient.conj() * x.detach()).real.sum(), y)
    assert compute_error_db(second_derivative, output.detach()) < -80


@pytest.mark.parametrize(
    "acquisition",
    [
        ACQUISITION,
        with_sequence(make_probe(7, "rf"), "focused", 2),
        with_sequence(make_probe(56, "bandpass"), "diverging", 2),
        replace(ACQUISITION, listening=np.arange(24).reshape(3, 8) % 5 > 0),
    ],
    ids=["iq", "rf", "patches", "partial_aperture"],
)
def test_operator_adjoints_are_exact_and_equal_gradients(acquisition, monkeypatch):
    monkeypatch.setattr("dbrefocus.engine.operators.ray.patches.partition._PAIR_NS", 3)
    receive_gains = np.linspace(0.5, 2, acquisition.n_elements)
    calibration = replace(Calibration.from_acquisition(acquisition), receive_gains=receive_gains)
    plan = Plan(acquisition, device=DEVICE, calibration=calibration)
    wave = plan.wave_operator()
    for operator in (plan.encode, plan.encode_adjoint, wave.forward, wave.adjoint, wave.scatter):
        assert_adjoint_and_gradients(operator)


@pytest.mark.parametrize("kind", ["iq", "rf"])
def test_operators_match_simulator(kind):
    acquisition = with_sequence(make_probe(16, kind), "diverging", 3)
    plan = Plan(acquisition, device=DEVICE)
    scene = make_small_wire_scene()
    frame = simulate(scene, acquisition)
    assert compute_error_db(plan.encode(simulate(scene, plan.multistatic)), frame) < -40

    wave = plan.wave_operator(frame)
    distance_m = (wave.positions_m - torch.tensor([2e-3, 0, 0.02], device=DEVICE)).norm(dim=2)
    image = distance_m == distance_m.min()
    point = replace(scene, positions_m=wave.positions_m[image].cpu().numpy(), amplitudes=np.ones(1))
    for operator, output_acquisition in ((wave, acquisition), (wave.scatter, plan.multistatic)):
        expected = simulate(point, output_acquisition)
        # The image absorbs the pulse's phase, so both quadratures count.
        in_phase = correlation(operator(image * 1), expected)
        quadrature = correlation(operator(image * 1j), expected)
        assert np.hypot(in_phase, quadrature) / (2**0.5 if kind == "iq" else 1) > 0.97


def test_wave_operator_is_calibrated_on_frame():
    frame, _ = simulate_phase_screen_case()
    wave = Plan(PHASE_SCREEN_ACQUISITION, device=DEVICE).wave_operator(frame)
    assert wave.calibration.element_delays_s.std() > 20e-9


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Plan(ACQUISITION).encode(FRAME), r"must end in \(8, 200, 8\)"),
        (lambda: Plan(make_probe(4, "rf")).encode(make_gaussian_noise(4, 769, 4)), "must be real"),
        (lambda: Plan(ACQUISITION, "tsvd").wave_operator(), "belongs to wave"),
        (lambda: Plan(ACQUISITION, variance_map=lambda state: state.image)(FRAME), "real tensor"),
        (lambda: Plan(ACQUISITION, "joined", variance_map=abs), "not to joined"),
        (lambda: FlowOptions(velocity=abs, denoiser=abs), "one function"),
        (lambda: FlowOptions(velocity=abs, precision="fp16"), "apply to weights"),
        (lambda: make_custom_flow_plan(denoiser=lambda x, t: x.real)(FRAME), "complex tensor"),
        (lambda: make_custom_flow_plan("dps", denoiser=lambda x, t: x.detach())(FRAME), "autograd"),
        (lambda: Kernels.on("cpu").replacing("custom", smoth=abs), "'smoth' is no kernel"),
        (lambda: ImageGrid([[0.0]], [0.01]), "one axis"),
        (lambda: ImageGrid([0.0], [np.nan]), "finite"),
        (lambda: ImageGrid([0, 1e-3], [0.01], np.ones((2, 1))), "inside has shape"),
        (lambda: Beamformer(ACQUISITION)(make_gaussian_noise(8, 200, 8)), "should be"),
        (lambda: Scanner(Plan(ACQUISITION), image=([0], [0])), "ImageGrid"),
    ],
)
def test_invalid_api_use_raises_specific_error(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


def test_oracle_variance_hook_reduces_error():
    acquisition = with_sequence(make_probe(24), "random", 1)
    scene = make_small_wire_scene()
    frame = add_noise(simulate(scene, acquisition), 0)
    truth = simulate(scene, make_probe(24))
    wire_positions_m = torch.tensor(scene.positions_m, device=DEVICE)

    def restrict_variance_to_wires(state):
        distance_m = torch.cdist(state.positions_m, wire_positions_m[None]).amin(dim=2)
        return state.variance * (distance_m < 3e-3)

    def recover_mean(hook):
        plan = Plan(acquisition, device=DEVICE, iterations=15, variance_map=hook, calibrate=False)
        return plan(frame).mean

    baseline_mean = recover_mean(None)
    assert compute_error_db(recover_mean(lambda state: state.variance), baseline_mean) < -60
    oracle_error_db = compute_error_db(recover_mean(restrict_variance_to_wires), truth)
    assert oracle_error_db < compute_error_db(baseline_mean, truth) - 0.3


@pytest.mark.parametrize("sampler", ["flower", "dps"])
def test_custom_velocity_matches_equivalent_denoiser(sampler):
    def compute_velocity(x, t):
        return (x - denoise_white_gaussian(x, t)) / t[:, None, None, None]

    actual = make_custom_flow_plan(sampler, velocity=compute_velocity)(FRAME, samples=2)
    expected = make_custom_flow_plan(sampler, denoiser=denoise_white_gaussian)(FRAME, samples=2)
    assert compute_error_db(actual.samples, expected.samples) < -60


def test_reciprocal_denoiser_outperforms_white_denoiser():
    acquisition = with_sequence(make_probe(8, n_samples=140), "random", 5)
    frame = add_noise(simulate(SCENE, acquisition), 30)
    truth = simulate(SCENE, acquisition.to_multistatic())

    def denoise_reciprocal(x, t):
        return denoise_white_gaussian((x + x.mT) / 2, t)

    def measure_error_db(denoiser):
        plan = make_custom_flow_plan("flower", acquisition, steps=32, denoiser=denoiser)
        return compute_error_db(plan(frame, samples=16).mean, truth)

    white_error_db = measure_error_db(denoise_white_gaussian)
    assert white_error_db == pytest.approx(10 * np.log10(3 / 8), abs=1)
    assert measure_error_db(denoise_reciprocal) < white_error_db - 2


def test_diverging_denoiser_raises_diverged_error():
    with pytest.raises(DivergedError):
        make_custom_flow_plan(denoiser=lambda x, t: 50 * x)(FRAME)


@pytest.mark.parametrize("method", ["wave", "flow"])
def test_custom_kernels_are_never_bypassed(method, monkeypatch):
    default_kernels = Kernels.on(DEVICE)
    called_names = set()

    def make_spy(name):
        def call_kernel(*arguments):
            called_names.add(name)
            return getattr(default_kernels, name)(*arguments)

        return call_kernel

    spies = {name: make_spy(name) for name in KERNEL_NAMES}
    custom_kernels = default_kernels.replacing("custom", **spies)
    if method == "wave":
        acquisition = ACQUISITION
        options = {}
    else:
        acquisition = with_sequence(SHORT_RECORD_PROBE, "random", 4)
        options = {"flow": FlowOptions(steps=1, warm_start="previous")}
    frame = add_noise(simulate(SCENE, acquisition))
    monkeypatch.setattr("dbrefocus.engine.wave.method.check_consistency", lambda *_: None)
    for factory_name in ("_cpu", "_gpu"):  # any use of the default kernels raises NameError
        monkeypatch.delattr(f"dbrefocus.kernels.{factory_name}")
    with Scanner(Plan(acquisition, method, device=custom_kernels, **options), samples=2) as scanner:
        outputs = [scanner.process(frame) for _ in range(2)]
    assert outputs[1].backend == f"{default_kernels.name}+custom"
    assert outputs[1].uncertainty_db.isfinite().all()
    assert called_names >= {"smooth", "matmul", "delay_and_sum"}


def test_verify_and_bench_accept_custom_kernels(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(verify_run, "build_engine_checks", lambda device: [])
    correct_kernels = Kernels.on(DEVICE).replacing(
        "reference", smooth=lambda *arguments: reference.smooth(*arguments).float()
    )
    assert {row["status"] for row in verify_kernels(correct_kernels)} == {"ok"}

    kernel_path = tmp_path / "custom.py"
    kernel_path.write_text("def smooth(values, width):\n    return values + 0\n")
    kernel_options = "--kernels", kernel_path, "--device", DEVICE
    message = run_cli("verify", "--no-networks", *kernel_options)
    assert f"smooth on {Kernels.on(DEVICE).name}+custom" in message

    report_path = tmp_path / "bench.json"
    case_options = "--parts", "frames", "--methods", "tikhonov", "--depth", 32, "--frames", 1
    assert run_cli("bench", "-o", report_path, *case_options, *kernel_options) == 0
    assert json.loads(report_path.read_text())["frames"][0]["backend"].endswith("+custom")

    for file_name, source_code, expected_message in (
        ("no_kernels.py", "def other(): pass", "defines none"),
        ("raises.py", "1 / 0", "ZeroDivisionError"),
    ):
        (tmp_path / file_name).write_text(source_code)
        assert expected_message in run_cli("verify", "--kernels", tmp_path / file_name)
    assert "takes a .py file" in run_cli("verify", "--kernels", tmp_path)


def test_beamformer_accepts_encoded_frame_and_numpy_axes():
    acquisition = with_sequence(make_probe(24, "rf"), "plane", 3)
    scene = replace(
        make_small_wire_scene(), positions_m=np.array([[2e-3, 0, 0.02]]), amplitudes=np.ones(1)
    )
    grid = ImageGrid(np.linspace(-5e-3, 5e-3, 51), np.linspace(0.022, 0.018, 41, dtype="f4")[::-1])
    frame = simulate(scene, acquisition).numpy()
    image = Beamformer(acquisition, grid, device=DEVICE)(frame)
    assert divmod(int(image.abs().argmax()), 51) == (20, 35)
    plan = Plan(acquisition, "adjoint", device=DEVICE)
    expected = Beamformer(plan.multistatic, grid, device=DEVICE)(plan(frame).mean)
    assert compute_error_db(image, expected) < -90


def test_beamformer_corrects_inverted_elements():
    array = make_probe(8)
    signs = np.array([1, -1, 1, 1, -1, -1, 1, 1.0])
    calibration = replace(
        Calibration.from_acquisition(array), transmit_gains=signs, receive_gains=signs
    )
    multistatic = simulate(make_small_wire_scene(), array, flaws=ElementErrors(0, signs, signs))
    actual = Beamformer(array, calibration=calibration)(multistatic)
    expected = Beamformer(array)(simulate(make_small_wire_scene(), array))
    assert compute_error_db(actual, expected) < -60
