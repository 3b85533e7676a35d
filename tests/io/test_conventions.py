"""Sampling, timing, aperture and unit conventions in recordings.

Each convention must recover the same scene, or be rejected with a message that names the cause.
"""

from dataclasses import replace
from functools import cache

import h5py
import numpy as np
import pytest
import torch

from dbrefocus import Plan
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.files import RAW_DATA_KEY, read_frame, write_zea
from tests.support import DEVICE, compute_error_db, make_convex_probe, make_probe

SCENE = Scene(
    np.array([[0.002, 0, 0.016], [-0.004, 0, 0.012], [0, 0, 0.021]]), np.array([3, 1, 1.0])
)
PERIOD_S = 1 / 4e6  # zea's default for the time of the pulse's peak
RF_PROBE = make_probe(17, "rf", pulse_delay_s=PERIOD_S)
IQ_PROBE = make_probe(17, "iq", pulse_delay_s=PERIOD_S)
DIVERGING = with_sequence(RF_PROBE, "diverging", 6)
#: As many transmits as elements, so that shapes cannot reveal swapped axes.
SQUARE = with_sequence(IQ_PROBE, "random", 17)


def make_walking_aperture(acquisition, channel_count):
    """Return the element indices of a walking aperture, as (transmit, channel)."""
    last_start = acquisition.n_elements - channel_count
    start_indices = np.linspace(0, last_start, acquisition.n_transmits).round()
    return start_indices.astype(int)[:, None] + np.arange(channel_count)


def make_aperture_mask(element_indices, n_elements):
    """Return (transmit, channel) `element_indices` as a (transmit, element) mask."""
    return (element_indices[..., None] == np.arange(n_elements)).any(axis=1)


def make_pulse_waveforms(peak_time_s, n_transmits):
    """Return a 4 MHz Gaussian pulse sampled at 250 MHz, as (transmit, sample)."""
    times_s = np.arange(1500) / 250e6 - peak_time_s
    pulse = np.exp(-((times_s / 2e-7) ** 2)) * np.cos(2 * np.pi * 4e6 * times_s)
    return np.tile(pulse, (n_transmits, 1))


@cache
def make_speckle_scene():
    return scenes.heart(206, depth_m=0.025, n_scatterers=3000)


TRANSMIT_MASK = make_aperture_mask(make_walking_aperture(DIVERGING, 11), 17)
LENS_DELAY_S = 2 * 1.5e-3 * (1 / 1000 - 1 / 1540)
#: The true acquisition, and the additional `write_zea` arguments of its file.
CASES = {
    "rf": (DIVERGING, {}),
    "iq": (with_sequence(IQ_PROBE, "diverging", 6), {}),
    "bandpass": (
        with_sequence(make_probe(17, "bandpass", pulse_delay_s=PERIOD_S), "diverging", 6),
        {},
    ),
    "harmonic": (replace(DIVERGING, pulse_delay_s=2 * PERIOD_S), {"center_frequency": 2e6}),
    "harmonic iq": (
        with_sequence(replace(IQ_PROBE, pulse_delay_s=2 * PERIOD_S), "plane", 6),
        {"center_frequency": 2e6},
    ),
    "late": (replace(DIVERGING, start_times_s=np.full(6, 9.03e-6), n_samples=401), {}),
    "early": (replace(DIVERGING, start_times_s=np.full(6, -4e-6)), {}),
    "staggered iq": (
        replace(with_sequence(IQ_PROBE, "plane", 6), start_times_s=np.linspace(-1.1e-6, 5e-6, 6)),
        {},
    ),
    "centred delays": (
        replace(DIVERGING, delays_s=DIVERGING.delays_s - DIVERGING.delays_s[:, 8:9]),
        {},
    ),
    "late pulse": (
        replace(DIVERGING, pulse_delay_s=2.6e-6),
        {"waveforms_two_way": make_pulse_waveforms(2.6e-6, 6)},
    ),
    "lens": (
        replace(DIVERGING, pulse_delay_s=PERIOD_S + LENS_DELAY_S),
        {"probe": {"lens_thickness": 1.5e-3, "lens_sound_speed": 1000}},
    ),
    "walking transmit": (
        replace(DIVERGING, apodization=TRANSMIT_MASK),
        {"t0_delays": np.where(TRANSMIT_MASK, DIVERGING.delays_s, np.nan)},
    ),
    "curved": (
        with_sequence(make_convex_probe(24, 0.012, pulse_delay_s=PERIOD_S), "random", 5),
        {},
    ),
    "repeated": (replace(DIVERGING, delays_s=DIVERGING.delays_s[[0, 0, 3, 3, 5, 0]]), {}),
    "more transmits than elements": (
        replace(
            RF_PROBE,
            delays_s=np.tile(DIVERGING.delays_s, (4, 1)),
            apodization=np.random.default_rng(0).choice([-1, 1], (24, 17)),
            start_times_s=np.zeros(24),
        ),
        {},
    ),
    "one transmit": (with_sequence(RF_PROBE, "diverging", 1), {}),
}


@pytest.fixture
def recover_frames(run_cli, tmp_path):
    """A function that writes frames to in.hdf5, runs `recover` and returns the output path."""

    def recover_frames(acquisition, frames, *options, **scan):
        input_path = write_zea(tmp_path / "in.hdf5", acquisition, frames, **scan)
        output_path = tmp_path / "out.hdf5"
        assert (
            run_cli("recover", input_path, "-o", output_path, "--samples", 0, "--force", *options)
            == 0
        )
        return output_path

    return recover_frames


@pytest.fixture
def find_peak_mm(draw_image):
    """A function that returns the mean (x, z) of the pixels above -1 dB in a file's image."""

    def find_peak_mm(path):
        x_mm, z_mm, image_db = draw_image(path)
        rows, columns = (image_db > -1).nonzero().T
        return float(x_mm[columns].mean()), float(z_mm[rows].mean())

    return find_peak_mm


@pytest.mark.parametrize("case_name", CASES)
def test_convention_recovers_scene_at_true_position(case_name, recover_frames, find_peak_mm):
    acquisition, scan = CASES[case_name]
    output_path = recover_frames(acquisition, [simulate(SCENE, acquisition)], **scan)
    max_error_db = {"one transmit": -6, "repeated": -14}.get(case_name, -24)
    expected = simulate(SCENE, acquisition.to_multistatic())
    assert compute_error_db(read_frame(output_path), expected) < max_error_db
    for path in (output_path, output_path.with_name("in.hdf5")):
        x_mm, z_mm = find_peak_mm(path)
        assert x_mm == pytest.approx(2, abs=0.45)
        assert z_mm == pytest.approx(16, abs=0.12)


@pytest.mark.parametrize(
    ("true_parameters", "expected_depth_mm"),
    [({"pulse_delay_s": 2.6e-6}, 9), ({"sound_speed_m_s": 1460}, 9.5)],
)
def test_unspecified_pulse_delay_is_distinguished_from_sound_speed_error(
    true_parameters, expected_depth_mm, tmp_path, find_peak_mm
):
    positions_m = make_probe(64).element_positions_m * 1.3
    probe = make_probe(64, element_positions_m=positions_m, n_samples=150, pulse_delay_s=PERIOD_S)
    acquisition = with_sequence(probe, "plane", 1)
    acquisition = replace(acquisition, delays_s=0 * acquisition.delays_s)
    depths_m = np.array([5, 9, 13, 17, 21]) * 1e-3
    scene = Scene(np.outer(depths_m, [0, 0, 1]), np.array([1, 4, 1.5, 2, 2]))
    frame = simulate(scene, replace(acquisition, **true_parameters))
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame])
    assert find_peak_mm(input_path)[1] == pytest.approx(expected_depth_mm, abs=0.25)


@pytest.mark.parametrize("aperture", ["walking", "fixed", "multiplexed"])
def test_wave_recovers_from_fewer_channels_than_elements(aperture, recover_frames):
    probe = make_probe(32, n_samples=141, pulse_delay_s=PERIOD_S)
    acquisition = with_sequence(probe, "random", 12)
    element_indices = {
        "walking": make_walking_aperture(acquisition, 16),
        "fixed": np.tile(np.arange(4, 28), (12, 1)),
        "multiplexed": np.arange(12)[:, None] % 2 + np.arange(30, -1, -2),
    }[aperture]
    frame = add_noise(simulate(make_speckle_scene(), acquisition), 20)
    frames = [frame.take_along_dim(torch.from_numpy(element_indices)[:, None], 2)]
    expected = simulate(make_speckle_scene(), probe)
    correlations = {}
    for method in ("wave", "tikhonov"):
        output_path = recover_frames(
            acquisition, frames, "--method", method, rx_aperture_indices=element_indices
        )
        correlations[method] = correlation(read_frame(output_path), expected)
    assert correlations["wave"] > 0.96
    assert 0.35 < correlations["tikhonov"] < 0.6


@pytest.mark.parametrize("method", ["wave", "tikhonov", "tsvd"])
def test_complementary_half_apertures_recover_exactly(method):
    full_aperture = with_sequence(make_probe(8), "hadamard", 8)
    receive_mask = np.repeat([np.arange(8) < 4, np.arange(8) >= 4], 8, axis=0)
    acquisition = replace(
        full_aperture,
        delays_s=np.zeros((16, 8)),
        apodization=np.tile(full_aperture.apodization, (2, 1)),
        start_times_s=np.zeros(16),
        listening=receive_mask,
    )
    frame = simulate(SCENE, acquisition)
    frame += torch.from_numpy(~receive_mask)[:, None]  # masked channels must be ignored
    recovery = Plan(acquisition, method, device=DEVICE)(frame, samples=0)
    assert compute_error_db(recovery.mean, simulate(SCENE, make_probe(8))) < -40


@pytest.mark.parametrize("n_transmits", [6, 36])
def test_wave_recovers_matrix_probe_data(n_transmits):
    axis_m = (np.arange(6) - 2.5) * 0.3e-3
    x_m, y_m = np.meshgrid(axis_m, axis_m)
    positions_m = np.c_[x_m.ravel(), y_m.ravel(), np.zeros(36)]
    probe = make_probe(36, element_positions_m=positions_m, element_width_m=0.27e-3, n_samples=120)
    rng = np.random.default_rng(7)
    scene = Scene(
        rng.uniform([-0.008, -0.008, 0.006], [0.008, 0.008, 0.016], (500, 3)),
        rng.standard_normal(500),
    )
    acquisition = with_sequence(probe, "random", n_transmits)
    expected = simulate(scene, probe)
    frame = simulate(scene, acquisition)
    errors_db = {
        method: compute_error_db(Plan(acquisition, method, device=DEVICE)(frame).mean, expected)
        for method in ("wave", "tikhonov")
    }
    assert errors_db["wave"] < (-40 if n_transmits == 36 else errors_db["tikhonov"])


def test_wave_recovers_256_elements():
    probe = make_probe(
        256,
        element_positions_m=make_probe(256).element_positions_m / 4,
        n_samples=75,
        start_times_s=np.full(256, 12e-6),
    )
    acquisition = with_sequence(probe, "random", 2)
    plan = Plan(acquisition, device=DEVICE, calibrate=False, iterations=4)
    recovery = plan(simulate(SCENE, acquisition))
    assert correlation(recovery.mean, simulate(SCENE, acquisition.to_multistatic())) > 0.85


@pytest.mark.parametrize(
    ("dtype", "offset", "peak"),
    [
        (torch.int16, 0, 32768),
        (torch.uint16, 32768, 32767),
        (torch.uint16, 2048, 2047),
        (torch.uint16, 500, 450),
        (torch.uint8, 128, 127),
    ],
)
@pytest.mark.parametrize("probe", [RF_PROBE, IQ_PROBE], ids=["rf", "iq"])
def test_integer_samples_are_read_without_their_offset(probe, dtype, offset, peak, tmp_path):
    acquisition = with_sequence(probe, "random", 3)
    frame = simulate(SCENE, acquisition)
    values = torch.view_as_real(frame) if probe.is_iq else frame[..., None]
    extreme_value = values.flatten()[values.abs().argmax()]
    counts = (values * -peak / extreme_value).round().clamp(max=32767)
    path = write_zea(tmp_path / "in.hdf5", acquisition, [frame])
    with h5py.File(path, "r+") as file:
        del file[RAW_DATA_KEY]
        file[RAW_DATA_KEY] = (counts + offset).to(dtype).numpy()[None]
    with open_recording(path) as recording:
        actual = recording.frame(0)
    assert torch.equal(torch.view_as_real(actual) if probe.is_iq else actual[..., None], counts)


def test_all_zero_frames_stay_zero_and_do_not_affect_other_frames(recover_frames):
    frame = simulate(SCENE, DIVERGING)
    output_path = recover_frames(DIVERGING, [0 * frame, frame, 0 * frame])
    assert not read_frame(output_path, 0).any()
    assert not read_frame(output_path, 2).any()
    assert compute_error_db(read_frame(output_path, 1), simulate(SCENE, RF_PROBE)) < -15


@pytest.mark.parametrize("command", ["recover", "image", "inspect", "validate"])
@pytest.mark.parametrize(
    ("acquisition", "overrides", "expected_message"),
    [
        (DIVERGING, {"t0_delays": DIVERGING.delays_s * 1e6}, "microseconds"),
        (DIVERGING, {"t0_delays": DIVERGING.delays_s * 1e3}, "milliseconds"),
        (DIVERGING, {"initial_times": np.full(6, 4.0)}, "microseconds"),
        (DIVERGING, {"center_frequency": 4.0}, "megahertz"),
        (DIVERGING, {"sound_speed": 1.54}, "millimetres per microsecond"),
        (DIVERGING, {"t0_delays": DIVERGING.delays_s.T}, "axes are swapped"),
        (DIVERGING, {"geometry": RF_PROBE.element_positions_m * 1e3}, "millimetres"),
        (DIVERGING, {"geometry": RF_PROBE.element_positions_m.T}, "axes are swapped"),
        (DIVERGING, {"geometry": RF_PROBE.element_positions_m[:, ::-1]}, "axes look swapped"),
        (DIVERGING, {"geometry": RF_PROBE.element_positions_m[:, [1, 0, 2]]}, "axes look swapped"),
        (DIVERGING, {"axes": (0, 2, 1)}, "axes swapped"),
        (DIVERGING, {"axes": (2, 1, 0)}, "axes swapped"),
        (DIVERGING, {"axes": (1, 0, 2)}, "axes swapped"),
        (SQUARE, {"tx_apodizations": SQUARE.apodization.T}, "axes swapped"),
        (SQUARE, {"axes": (2, 1, 0)}, "axes swapped"),
    ],
)
def test_wrong_units_and_axes_are_reported(
    run_cli, tmp_path, command, acquisition, overrides, expected_message
):
    scan = dict(overrides)
    axes = scan.pop("axes", (0, 1, 2))
    probe_values = {"probe_geometry": scan.pop("geometry")} if "geometry" in scan else None
    frame = simulate(SCENE, acquisition).permute(axes).contiguous()
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame], probe_values, **scan)
    output_options = ["-o", tmp_path / "out"] if command in ("recover", "image") else []
    assert expected_message in run_cli(command, input_path, *output_options)
    assert list(tmp_path.iterdir()) == [input_path]
