"""The encoding operator H, its multistatic time window, and the transmit sequences."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dbrefocus import InputError, kernels
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.sequences import (
    TRANSMIT_FAMILIES,
    build_hadamard_matrix,
    phased_array,
    with_sequence,
)
from dbrefocus.simulation.simulator import simulate
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

SAMPLING_KINDS = "iq", "rf", "bandpass"


def build_encoding(acquisition):
    return Encoding(acquisition, kernels.select_kernels(DEVICE))


@given(
    kind=st.sampled_from(SAMPLING_KINDS),
    n_transmits=st.integers(1, 9),
    n_elements=st.integers(2, 7),
    n_samples=st.integers(16, 67),
    seed=st.integers(0, 99),
)
def test_encoding_satisfies_adjoint_identity(kind, n_transmits, n_elements, n_samples, seed):
    rng = np.random.default_rng(seed)
    acquisition = make_probe(
        n_elements,
        kind,
        n_samples=n_samples,
        delays_s=rng.uniform(-1e-6, 2e-6, (n_transmits, n_elements)),
        apodization=rng.uniform(-1, 1, (n_transmits, n_elements)),
        start_times_s=rng.uniform(-1e-6, 3e-6, n_transmits),
    )
    encoding = build_encoding(acquisition)
    x = make_gaussian_noise(*encoding.multistatic.frame_shape, dtype=acquisition.dtype).to(DEVICE)
    noise = make_gaussian_noise(*acquisition.frame_shape, seed=1, dtype=x.dtype).to(DEVICE)
    y = encoding.forward(x) + noise
    range_product = (encoding.forward(x).conj() * y).sum()
    domain_product = (x.conj() * encoding.adjoint(y)).sum()
    assert compute_error_db(range_product, domain_product) < -90


@pytest.mark.parametrize("kind", SAMPLING_KINDS)
@pytest.mark.parametrize("family", TRANSMIT_FAMILIES)
def test_encoding_matches_direct_simulation_of_transmits(family, kind):
    acquisition = with_sequence(make_probe(12, kind), family, 5)
    acquisition = replace(acquisition, start_times_s=[3.1e-6, 2.0e-6, 2.77e-6, 4e-6, 2.5e-6])
    encoding = build_encoding(acquisition)
    scene = make_small_wire_scene()
    actual = encoding.forward(simulate(scene, encoding.multistatic, pulse_cycles=8).to(DEVICE))
    expected = simulate(scene, acquisition, pulse_cycles=8)
    assert compute_error_db(actual, expected) < -45


def test_echo_delayed_past_record_does_not_wrap_around():
    probe = make_probe(2, "rf", n_samples=64)
    acquisition = replace(
        probe, delays_s=[[0, 20 / 16e6]], apodization=[[1, -2]], start_times_s=[0]
    )
    multistatic = torch.zeros(2, 64, 2)
    multistatic[1, [10, 60]] = 1
    expected = torch.zeros(1, 64, 2)
    expected[0, 30] = -2
    actual = build_encoding(acquisition).forward(multistatic.to(DEVICE))
    assert compute_error_db(actual, expected) < -100


@pytest.mark.parametrize(
    ("delay_samples", "start_samples", "expected_start_sample", "expected_sample_count"),
    [
        ([[0, 9], [9, 0]], [0, 0], 0, 100),  # the common case keeps the frame's window
        ([[0, 9], [9, 0]], [30, 34.5], 30, 105),
        ([[20, 29], [29, 20]], [30, 30], 10, 100),  # a delay common to all elements is removed
        ([[-5, 5], [0, 0]], [0, 0], 0, 105),
        ([[3, 9], [9, 4]], [-7, -7], -7, 100),
    ],
)
def test_multistatic_window_follows_delays_and_start_times(
    delay_samples, start_samples, expected_start_sample, expected_sample_count
):
    acquisition = make_probe(
        2,
        "rf",
        n_samples=100,
        apodization=np.ones((2, 2)),
        delays_s=np.array(delay_samples) / 16e6,
        start_times_s=np.array(start_samples) / 16e6,
    )
    multistatic = acquisition.to_multistatic()
    assert multistatic.start_times_s * 16e6 == pytest.approx([expected_start_sample] * 2)
    assert multistatic.n_samples == expected_sample_count


@pytest.mark.parametrize("order", [2, 12, 32, 48, 80, 96, 128, 192])
def test_hadamard_codes_are_orthogonal(order):
    matrix = build_hadamard_matrix(order)
    assert np.array_equal(matrix @ matrix.T, order * np.eye(order))


@pytest.mark.parametrize(
    ("family", "focus_m"), [("focused", 0.06), ("wide", 0.15), ("diverging", -0.03)]
)
def test_wavefronts_coincide_at_focus(family, focus_m):
    acquisition = with_sequence(phased_array(), family, 80)
    focal_point_m = focus_m * np.array([1, 0, 1]) / np.sqrt(2)
    travel_times_s = np.linalg.norm(acquisition.element_positions_m - focal_point_m, axis=1) / 1540
    assert np.ptp(acquisition.delays_s[-1] + np.sign(focus_m) * travel_times_s) < 1e-15


def test_plane_waves_are_interleaved_over_sector():
    acquisition = with_sequence(phased_array(), "plane", 4)
    angles_deg = np.degrees(np.arcsin(np.diff(acquisition.delays_s)[:, 0] * 1540 / 0.25e-3))
    assert angles_deg == pytest.approx(np.linspace(-45, 45, 80)[[10, 30, 50, 70]])


def test_nan_delays_are_accepted_only_for_inactive_elements():
    delays_s = np.where(np.eye(4), 0, np.nan)
    actual = build_encoding(make_probe(4, delays_s=delays_s)).matrix
    assert torch.equal(actual, build_encoding(make_probe(4)).matrix)
    with pytest.raises(InputError, match="non-finite"):
        make_probe(4, delays_s=delays_s, apodization=np.ones((4, 4)))
