"""Checks of whole methods and networks, against float64, simulated truth and eager torch."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.flow.options import FlowOptions
from dbrefocus.engine.flow.prior import load_weights
from dbrefocus.engine.linear import decoders
from dbrefocus.engine.plan import SHIPPED_WEIGHTS, Plan
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.kernels import Kernels
from dbrefocus.network import backends
from dbrefocus.network.precision import TOLERANCES
from dbrefocus.realtime.stream_processor import StreamOptions, StreamProcessor
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import heart
from dbrefocus.simulation.simulator import ElementErrors, make_phase_screen, simulate
from dbrefocus.verify.kernel_checks import ActualAndExpected, Check

_NOMINAL_SPEED_M_S = 1540
_TRUE_SPEED_M_S = 1480


def build_engine_checks(device: torch.device) -> list[Check]:
    """Return the checks of the linear decoders, `wave`, calibration and, on a GPU, CUDA graphs."""
    checks = []
    for method in decoders.LINEAR_METHODS:
        for family in ("random", "focused"):
            run_decoder = partial(_run_decoder, method, family)
            checks.append(Check(method, f"{family}, against a float64 SVD", -90, run_decoder))
    checks += [
        # Tikhonov's error on this frame is near 0 dB.
        Check("wave", "4 random of 80, against the simulated truth", -12, _run_wave),
        # Without calibration, both of these errors are near 0 dB.
        Check(
            "calibration",
            "a phase screen of 30 ns, against the true delays",
            -15,
            _run_delay_calibration,
        ),
        Check(
            "calibration",
            "1480 m/s for 1540, against the true difference",
            -15,
            _run_speed_calibration,
        ),
    ]
    if device.type == "cuda":
        checks.append(Check("wave", "a graph against single launches", -60, _run_graph_replay))
    return checks


def build_network_checks(backend: str) -> list[Check]:
    """Return the checks of an exported `backend`: a sampler, and each precision and gradient."""
    run_sampler = partial(_run_sampler, backend)
    checks = [Check(backend, "a sampler's frames, against torch's", -40, run_sampler)]
    precisions = ["fp32"] if backend == "onnxruntime" else list(TOLERANCES)
    for precision in precisions:
        tolerance_db = round(20 * float(torch.tensor(TOLERANCES[precision]).log10()))
        for is_gradient in (False, True):
            case = f"{precision} {'gradient' if is_gradient else 'network'}, against torch"
            run_network = partial(_run_network, backend, precision, is_gradient)
            checks.append(Check(backend, case, tolerance_db, run_network))
    return checks


def _simulate_heart(acquisition: Acquisition) -> Tensor:
    return simulate(heart(401, depth_m=0.036, n_scatterers=4000), acquisition)


@cache
def _simulate_case(family: str, n_transmits: int, n_elements: int) -> tuple[Acquisition, Tensor]:
    acquisition = with_sequence(phased_array(n_elements, 199), family, n_transmits)
    return acquisition, _simulate_heart(acquisition)


def _run_decoder(method: str, family: str, kernels: Kernels) -> ActualAndExpected:
    acquisition, frame = _simulate_case(family, n_transmits=7, n_elements=13)
    gamma = 0.03 if method in decoders.REGULARISED_METHODS else None
    plan = Plan(acquisition, method, device=kernels, gamma=gamma)
    return plan(frame).mean, decoders.decode_reference(plan.encoding, frame, method, gamma or 0)


def _run_wave(kernels: Kernels) -> ActualAndExpected:
    acquisition, frame = _simulate_case("random", n_transmits=4, n_elements=80)
    truth = _simulate_heart(acquisition.to_multistatic())
    plan = Plan(acquisition, device=kernels, calibrate=False)
    return plan(add_noise(frame)).mean, truth


def _estimate_calibration(
    kernels: Kernels, true_speed_m_s: float, element_errors: ElementErrors | None
) -> Calibration:
    """Return the calibration of a frame simulated with `true_speed_m_s` and `element_errors`."""
    acquisition = with_sequence(phased_array(32, 140), "random", 8)
    true_acquisition = replace(acquisition, sound_speed_m_s=true_speed_m_s)
    scene = heart(402, depth_m=0.025, n_scatterers=3000)
    frame = simulate(scene, true_acquisition, flaws=element_errors)
    calibration = Plan(acquisition, device=kernels)(add_noise(frame, 20)).calibration
    assert calibration
    return calibration


def _run_delay_calibration(kernels: Kernels) -> ActualAndExpected:
    """Return the estimated and true element delays, in ns."""
    phase_screen = make_phase_screen(32, 30e-9, seed=402)
    actual = _estimate_calibration(kernels, _NOMINAL_SPEED_M_S, phase_screen)
    true_delays_s = np.asarray(phase_screen.delays_s)
    expected = replace(actual, element_delays_s=true_delays_s).remove_piston_and_tilt()
    return (
        torch.tensor(1e9 * actual.element_delays_s),
        torch.tensor(1e9 * expected.element_delays_s),
    )


def _run_speed_calibration(kernels: Kernels) -> ActualAndExpected:
    """Return the estimated and true offsets from the nominal sound speed, in m/s."""
    estimated_m_s = _estimate_calibration(kernels, _TRUE_SPEED_M_S, None).sound_speed_m_s
    return (
        torch.tensor([estimated_m_s - _NOMINAL_SPEED_M_S]),
        torch.tensor([float(_TRUE_SPEED_M_S - _NOMINAL_SPEED_M_S)]),
    )


def _run_graph_replay(kernels: Kernels) -> ActualAndExpected:
    """Return the mean of a stream's second frame, and that of the same frame without a graph."""
    acquisition, clean_frame = _simulate_case("random", n_transmits=4, n_elements=80)
    plan = Plan(acquisition, device=kernels, iterations=6)
    processor = StreamProcessor(plan, StreamOptions())
    frames = [add_noise(clean_frame, seed=seed) for seed in (0, 1)]
    results = [processor(acquisition.view_frame(frame).to(kernels.device), 0) for frame in frames]
    return results[1].solution.mean, plan(frames[1]).mean


def _run_sampler(backend: str, kernels: Kernels) -> ActualAndExpected:
    """Export, build, load and run the network in a sampler: for a first frame and a replay."""
    probe = replace(phased_array(80, 24), start_times_s=np.full(80, 32e-6))
    acquisition = with_sequence(probe, "random", 8)
    clean_frame = simulate(heart(403, depth_m=0.036, n_scatterers=1500), acquisition)

    def recover_frames(network: str) -> Tensor:
        plan = Plan(acquisition, "flow", device=kernels, flow=FlowOptions(steps=2, network=network))
        means = [plan(add_noise(clean_frame, seed=seed), 1, seed).mean for seed in (0, 1)]
        return torch.stack(means)

    return recover_frames(backend), recover_frames("torch")


def _run_network(
    backend: str, precision: str, is_gradient: bool, kernels: Kernels
) -> ActualAndExpected:
    network, _ = load_weights(SHIPPED_WEIGHTS["flow"])
    input_shape = 2, network.architecture.inputs, 1, 37, 80
    spec = backends.build_graph_spec(network, input_shape, precision, is_gradient)
    graph = backends.load_graph(network, spec, backends.import_backend(backend), kernels.device)
    return backends.evaluate_graph_and_reference(graph, network, spec, kernels.device)
