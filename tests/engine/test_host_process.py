"""The engine inside a host application: ambient torch modes, and object lifetimes."""

import gc
import threading
import weakref
from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch

from dbrefocus import Beamformer, InputError, Plan, Scanner, TransmitChooser
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.support import DEVICE, compute_error_db, make_probe

ACQUISITION = with_sequence(make_probe(48, n_samples=160), "diverging", 4)
SCENE = scenes.heart(233, depth_m=0.028, n_scatterers=1000)
FRAME = add_noise(simulate(SCENE, ACQUISITION), 30)


@contextmanager
def use_global_setting(set_value, value, default):
    set_value(value)
    try:
        yield
    finally:
        set_value(default)


TORCH_MODES = {
    "autocast": partial(torch.autocast, DEVICE, torch.bfloat16),
    "inference": torch.inference_mode,
    "default device": partial(torch.device, "meta"),
    "default dtype": partial(
        use_global_setting, torch.set_default_dtype, torch.float16, torch.float32
    ),
    "matmul precision": partial(
        use_global_setting, torch.set_float32_matmul_precision, "medium", "highest"
    ),
}


def run_public_api():
    """Return a tensor from each public entry point, by name."""
    plan = Plan(ACQUISITION, device=DEVICE)
    result = plan(FRAME, samples=1)
    with Scanner(Plan(ACQUISITION, "tikhonov", device=DEVICE)) as scanner:
        scanner_output = scanner.process(FRAME)
    hadamard_plan = Plan(with_sequence(make_probe(16), "hadamard", 16), "tikhonov", device=DEVICE)
    hadamard_frame = simulate(SCENE, hadamard_plan.acquisition)
    return {
        "mean": result.mean,
        "variance": result.variance,
        "batch": next(plan.batch([FRAME])).mean,
        "encode": plan.encode(result.mean),
        "image": Beamformer(ACQUISITION, device=DEVICE)(FRAME),
        "scanner image": scanner_output.image,
        "simulated": hadamard_frame,
        "decoded": hadamard_plan(hadamard_frame).mean,
        "choice": torch.tensor(TransmitChooser(ACQUISITION)(result, 2), device="cpu"),
    }


get_expected_results = cache(run_public_api)


@pytest.mark.parametrize("mode", TORCH_MODES)
def test_ambient_torch_mode_does_not_change_results(mode):
    expected = get_expected_results()
    with TORCH_MODES[mode]():
        actual = run_public_api()
    errors_db = {name: compute_error_db(actual[name], expected[name]) for name in expected}
    assert max(errors_db.values()) < -70, errors_db


def test_unclosed_scanner_releases_its_thread_and_memory():
    threads_before = set(threading.enumerate())
    scanner = Scanner(Plan(ACQUISITION, "tikhonov", device=DEVICE), image=False)
    scanner.push(FRAME)
    assert scanner.pull().error is None
    (worker,) = set(threading.enumerate()) - threads_before
    plan_reference = weakref.ref(scanner.plan)
    del scanner
    worker.join(timeout=60)
    gc.collect()
    assert not worker.is_alive()
    assert plan_reference() is None


def test_assigned_scanner_option_takes_effect_or_is_rejected():
    with Scanner(Plan(ACQUISITION, "tikhonov", device=DEVICE)) as scanner:
        scanner.range_db = 20
        assert scanner.process(FRAME).bmode_db.min() == -20
        with pytest.raises(InputError, match="dynamic range"):
            scanner.range_db = 0
        with pytest.raises(AttributeError, match="budget_ms is fixed"):
            scanner.budget_ms = 10
