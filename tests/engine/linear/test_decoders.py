"""The linear methods, and the automatic choice of Tikhonov's `gamma`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus import InputError, Plan
from dbrefocus.engine.linear.decoders import GAMMA_CANDIDATES, LINEAR_METHODS, decode_reference
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_heart_scene,
    make_small_wire_scene,
)


@pytest.mark.parametrize("kind", ["iq", "rf"])
@pytest.mark.parametrize("family", ["focused", "random"])
@pytest.mark.parametrize("method", LINEAR_METHODS)
def test_decoder_matches_float64_reference(method, family, kind):
    acquisition = with_sequence(make_probe(13, kind, n_samples=101), family, 7)
    gamma = 0.01 if method in ("tikhonov", "tsvd") else None
    plan = Plan(acquisition, method, gamma=gamma, device=DEVICE)
    frame = make_gaussian_noise(*acquisition.frame_shape, dtype=acquisition.dtype)
    actual = plan(frame).mean
    expected = decode_reference(plan.encoding, frame, method, gamma or 0)
    assert actual.dtype == acquisition.dtype
    assert compute_error_db(actual, expected) < -90


@pytest.mark.parametrize("snr_db", [-10, 10, 40])
@pytest.mark.parametrize(
    ("family", "transmit_count"), [("hadamard", 16), ("focused", 16), ("plane", 6)]
)
def test_automatic_gamma_is_within_1_db_of_oracle(family, transmit_count, snr_db):
    acquisition = with_sequence(make_probe(16), family, transmit_count)
    scene = make_small_wire_scene()
    truth = simulate(scene, make_probe(16))
    frame = add_noise(simulate(scene, acquisition), snr_db)

    def measure_error_db(gamma):
        plan = Plan(acquisition, "tikhonov", gamma=gamma, device=DEVICE)
        return compute_error_db(plan(frame).mean, truth)

    assert measure_error_db(None) < min(map(measure_error_db, GAMMA_CANDIDATES)) + 1


def test_late_and_staggered_records_are_aligned_in_time():
    acquisition = with_sequence(make_probe(8), "hadamard", 8)
    acquisition = replace(acquisition, start_times_s=np.linspace(5e-6, 7.3e-6, 8), n_samples=150)
    plan = Plan(acquisition, "tikhonov", device=DEVICE)
    scene = make_small_wire_scene()
    actual = plan(simulate(scene, acquisition, pulse_cycles=8)).mean
    assert compute_error_db(actual, simulate(scene, plan.multistatic, pulse_cycles=8)) < -55


def test_gamma_is_selected_for_each_frame():
    acquisition = with_sequence(make_probe(8), "hadamard", 8)
    plan = Plan(acquisition, "tikhonov", device=DEVICE)
    noiseless_frame = simulate(make_small_heart_scene(), acquisition)
    results = [plan(add_noise(noiseless_frame, snr_db)) for snr_db in (60, 20, 0, 60)]
    gammas = [result.estimates["gamma"] for result in results]
    assert gammas[0] < gammas[1] < gammas[2]
    assert torch.equal(results[0].mean, results[3].mean)


@pytest.mark.parametrize(
    ("options", "frame", "message"),
    [
        ({"method": "best"}, None, "unknown method"),
        ({"gamma": 0.1}, None, "gamma applies"),
        ({"method": "tsvd", "gamma": float("nan")}, None, "gamma must"),
        ({"iterations": 0}, None, "iterations"),
        ({}, make_gaussian_noise(4, 4, 200), "should be"),
        ({}, torch.ones(4, 200, 4), "must be complex"),
        ({}, make_gaussian_noise(4, 200, 4) / 0, "non-finite"),
    ],
)
def test_invalid_options_and_frames_raise_specific_error(options, frame, message):
    with pytest.raises(InputError, match=message):
        Plan(make_probe(4), **options)(frame)
