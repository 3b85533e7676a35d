"""Property tests: linearity, and invariance to scale, transmit order and the time origin."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dbrefocus import Plan
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

SAMPLING_KINDS = st.sampled_from(["iq", "rf", "bandpass"])
LINEAR_METHODS = st.sampled_from(["adjoint", "ramp", "tikhonov", "tsvd"])


@st.composite
def generate_acquisitions(draw):
    """Generate small acquisitions with random transmits, start times and receive masks."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    n_elements = draw(st.integers(2, 9))
    n_transmits = draw(st.integers(1, 11))
    shape = n_transmits, n_elements
    receive_mask = rng.random(shape) < draw(st.sampled_from([0.6, 1]))
    receive_mask[0, 0] = True
    return replace(
        make_probe(n_elements, draw(SAMPLING_KINDS)),
        n_samples=draw(st.integers(33, 70)),
        listening=receive_mask,
        delays_s=rng.uniform(-1e-6, 1e-6, shape),
        apodization=rng.uniform(-1, 1, shape),
        start_times_s=rng.uniform(2e-6, 4e-6, n_transmits),
    )


def decode_frame(acquisition, method, frame):
    gamma = 0.1 if method in ("tikhonov", "tsvd") else None
    return Plan(acquisition, method, gamma=gamma, device=DEVICE)(frame).mean


def make_noise_frame(acquisition, seed):
    frame = make_gaussian_noise(*acquisition.frame_shape, seed=seed, dtype=acquisition.dtype)
    return frame.to(DEVICE)


def shift_time_origin(acquisition, shift_s):
    return replace(
        acquisition,
        delays_s=acquisition.delays_s + shift_s,
        start_times_s=acquisition.start_times_s + shift_s,
    )


@cache
def simulate_wire_case(kind):
    acquisition = with_sequence(make_probe(12, kind), "diverging", 5)
    return acquisition, add_noise(simulate(make_small_wire_scene(), acquisition), 30)


@given(generate_acquisitions())
def test_encoding_with_receive_mask_satisfies_adjoint_identity(acquisition):
    encoding = Plan(acquisition, "adjoint", device=DEVICE).encoding
    x = make_noise_frame(encoding.multistatic, seed=1)
    y = encoding.forward(x) + make_noise_frame(acquisition, seed=2)
    range_product = (encoding.forward(x).conj() * y).sum()
    domain_product = (x.conj() * encoding.adjoint(y)).sum()
    assert compute_error_db(range_product, domain_product) < -90


@given(generate_acquisitions(), LINEAR_METHODS, st.floats(-30, 30))
def test_linear_methods_satisfy_superposition(acquisition, method, gain):
    first_frame = make_noise_frame(acquisition, seed=1)
    second_frame = make_noise_frame(acquisition, seed=2)
    first_mean = decode_frame(acquisition, method, first_frame)
    second_mean = decode_frame(acquisition, method, second_frame)
    actual = decode_frame(acquisition, method, first_frame + gain * second_frame)
    assert compute_error_db(actual, first_mean + gain * second_mean) < -90


@given(generate_acquisitions(), LINEAR_METHODS, st.randoms(use_true_random=False))
def test_linear_methods_are_invariant_to_transmit_order(acquisition, method, rng):
    order = rng.sample(range(acquisition.n_transmits), acquisition.n_transmits)
    frame = make_noise_frame(acquisition, seed=1)
    actual = decode_frame(acquisition.select(order), method, frame[order])
    assert compute_error_db(actual, decode_frame(acquisition, method, frame)) < -80


@settings(max_examples=5)
@given(SAMPLING_KINDS, st.permutations(range(5)), st.integers(-12, 12))
def test_wave_is_invariant_to_scale_and_transmit_order(kind, order, scale_exponent):
    acquisition, frame = simulate_wire_case(kind)
    scale = 10.0**scale_exponent
    actual = Plan(acquisition.select(order), device=DEVICE)(frame[order] * scale).mean / scale
    expected = Plan(acquisition, device=DEVICE)(frame).mean
    assert compute_error_db(actual, expected) < -30


@settings(max_examples=6)
@given(SAMPLING_KINDS, st.sampled_from(["wave", "tikhonov"]), st.integers(-30, 30))
def test_time_origin_shift_changes_only_multistatic_window(kind, method, shift_samples):
    acquisition, frame = simulate_wire_case(kind)
    rate_hz = acquisition.sampling_frequency_hz
    shifted_acquisition = shift_time_origin(acquisition, shift_samples / rate_hz)
    shifted_plan = Plan(shifted_acquisition, method, device=DEVICE)
    expected = Plan(acquisition, method, device=DEVICE)(frame).mean
    start_s = shifted_plan.multistatic.start_times_s[0]
    start_index = round(-start_s * rate_hz)
    phasor = np.exp(-2j * np.pi * 4e6 * start_s) if acquisition.is_iq else 1
    actual = shifted_plan(frame).mean[:, start_index : start_index + expected.shape[1]] * phasor
    assert start_s == pytest.approx(min(shift_samples, 0) / rate_hz)
    assert compute_error_db(actual, expected) < -25
