"""Measured and externally simulated sample recordings. The tests skip if they are absent."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch

from dbrefocus import Kernels, Plan
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.wave.calibration.probe.autofocus import estimate_autofocus_calibration
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.noise import add_noise
from tests.files import SCAN_GROUP, read_frame
from tests.support import compute_error_db, get_sample_path

ZEA_PULSE_PEAK_S = 2.56e-7  # the delay of the pulse's peak in zea's simulations


@pytest.fixture
def recover_sample(run_cli, tmp_path):
    """A function that recovers a sample recording into out.hdf5 and returns frame 0."""

    def recover_sample(name):
        assert run_cli("recover", get_sample_path(name), "-o", tmp_path / "out.hdf5") == 0
        return read_frame(tmp_path / "out.hdf5")

    return recover_sample


def read_start_time_s(path):
    with h5py.File(path) as file:
        return float(file[f"{SCAN_GROUP}/initial_times"][0])


def encode_and_recover(name, seed=0, snr_db=np.inf, **acquisition_overrides):
    """Return the `wave` recovery of four random encodings of a multistatic file, and its frame."""
    with open_recording(get_sample_path(name)) as recording:
        probe = replace(recording.acquisition, **acquisition_overrides)
        truth = recording.frame(0)
    plan = Plan(with_sequence(probe, "random", 4, seed))
    return plan(add_noise(plan.encoding.forward(truth), snr_db)), truth


def test_measured_notch_is_recovered_from_four_random_transmits(recover_sample):
    expected = read_frame(get_sample_path("measured/notch_multistatic.hdf5"))
    assert correlation(recover_sample("measured/notch_random4.hdf5"), expected) >= 0.90


@pytest.mark.parametrize(
    ("name", "truth_name", "adc_scale"),
    [
        ("simulated/zea_hadamard_rf", "simulated/zea_sta_truth_rf", 1),
        ("simulated/zea_focused_rf_int16", "simulated/zea_sta_truth_rf", 107655.5546875),
        ("simulated/zea_sta_truth_iq", "simulated/zea_sta_truth_iq", 1),
        ("measured/copper_weak_elements", "measured/copper_weak_elements", 1),
    ],
)
def test_full_rank_files_are_recovered_exactly(recover_sample, name, truth_name, adc_scale):
    actual = recover_sample(f"{name}.hdf5")
    expected = read_frame(get_sample_path(f"{truth_name}.hdf5")) * adc_scale
    assert compute_error_db(actual, expected) < -40


def test_uff_result_times_refer_to_pulse_peak(recover_sample, tmp_path):
    actual = recover_sample("simulated/uff_diverging_rf.uff")
    start_s = read_start_time_s(tmp_path / "out.hdf5") + ZEA_PULSE_PEAK_S
    truth = read_frame(get_sample_path("simulated/zea_sta_truth_rf.hdf5"))
    phasors = torch.exp(2j * torch.pi * torch.fft.rfftfreq(1024, 1 / 15.625e6) * start_s)
    expected = torch.fft.irfft(torch.fft.rfft(truth, 1024, dim=1) * phasors[:, None], dim=1)
    assert compute_error_db(actual, expected[:, : actual.shape[1]]) < -25


def test_weak_transmit_elements_are_reported(recover_sample, capsys):
    recover_sample("measured/copper_weak_elements.hdf5")
    assert "weak transmitters: 0, 2, 6, 10, 14, 18, 22, 26, 30\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "depths_mm"),
    [
        ("simulated/uff_diverging_rf.uff", (8, 12, 15, 18)),
        ("simulated/zea_planewave_iq.hdf5", (8, 12, 15, 18)),
    ],
)
def test_targets_are_imaged_at_true_depths(draw_image, name, depths_mm):
    _, z_mm, image_db = draw_image(get_sample_path(name))
    for depth_mm in depths_mm:
        row_mask = (z_mm - depth_mm).abs() < 1.4
        peak_row = image_db[row_mask].amax(dim=1).argmax()
        assert float(z_mm[row_mask][peak_row]) == pytest.approx(depth_mm, abs=0.25)


def test_autofocus_estimates_pulse_delay_of_field_ii_data():
    with open_recording(get_sample_path("simulated/fieldii_planewave3.hdf5")) as recording:
        calibration = estimate_autofocus_calibration(
            recording.acquisition, recording.frame(0), Kernels.on("cpu")
        )
    assert calibration.pulse_delay_s == pytest.approx(2.6e-6, abs=0.3e-6)


def test_bandpass_sampled_disc_is_brighter_than_background(draw_image):
    x_mm, z_mm, image_db = draw_image(get_sample_path("measured/disk_bandpass_cine.hdf5"))
    radius_mm = torch.hypot(x_mm + 1, z_mm[:, None] - 22.5)
    disc_db = image_db[radius_mm < 9].median()
    background_db = image_db[(radius_mm - 12.5).abs() < 1].median()
    assert disc_db > background_db + 15


def test_staggered_plane_wave_result_matches_its_stored_start_time(recover_sample, tmp_path):
    actual = recover_sample("simulated/zea_planewave_iq.hdf5")
    start_s = read_start_time_s(tmp_path / "out.hdf5")
    truth = read_frame(get_sample_path("simulated/zea_sta_truth_iq.hdf5"))
    frequencies_hz = torch.fft.fftfreq(512, 1 / 7.8125e6) + 3.90625e6
    phasors = torch.exp(2j * torch.pi * frequencies_hz * start_s)
    expected = torch.fft.ifft(torch.fft.fft(truth, 512, dim=1) * phasors[:, None], dim=1)
    assert compute_error_db(actual, expected[:, : actual.shape[1]]) < -30


def test_measured_copper_is_recovered_from_four_random_transmits():
    recovery, expected = encode_and_recover("measured/copper_weak_elements.hdf5", seed=7)
    assert correlation(recovery.mean, expected) >= 0.80


@pytest.mark.parametrize(
    ("name", "min_correlation", "trust_range"),
    [("plain", 0.96, (0.99, 1)), ("wall_b", 0.85, (0.8, 0.99))],
)
def test_full_wave_data_is_recovered_from_four_random_transmits(name, min_correlation, trust_range):
    recovery, expected = encode_and_recover(
        f"fullwave/{name}.hdf5", seed=7, snr_db=20, pulse_delay_s=0.0
    )
    assert correlation(recovery.mean, expected) > min_correlation
    assert trust_range[0] <= np.median(recovery.calibration.trust) <= trust_range[1]


def test_speckle_level_beside_disc_is_uniform_in_depth():
    with open_recording(get_sample_path("measured/disk_bandpass_cine.hdf5")) as recording:
        plan = Plan(recording.acquisition)
        frame = recording.frame(17)
    beamformer = Beamformer(plan.multistatic)
    x_mm = 1e3 * beamformer.grid.x_m
    z_mm = 1e3 * beamformer.grid.z_m
    column_mask = (x_mm.abs() - 14.5).abs() < 1.5
    intensity = beamformer(plan(frame).mean)[:, column_mask].abs().square()
    levels_db = [
        10 * intensity[z_mm.floor() == depth_mm].mean().log10() for depth_mm in range(21, 36)
    ]
    assert np.ptp(levels_db) < 6


@pytest.mark.parametrize(
    "name",
    [
        "clean.npz",
        "tone.npz",
        "offset.npz",
        "harmonic.npz",
        "zero_filled.npz",
        "peak_by_transmit.npz",
        "inverted_pulses.hdf5",
        "letter_case.npz",
        "with_string.mat",
        "wave_speed.uff",
        "verasonics_standin.mat",
    ],
)
def test_common_file_variants_match_ground_truth(recover_sample, tmp_path, name):
    truths = np.load(get_sample_path("cases/truth.npz"))
    key = name.partition(".")[0]
    truth = torch.from_numpy(truths[key if key in truths else "plain"]).float()
    low_hz, high_hz = (4e6, 5.6e6) if key == "harmonic" else (2.6e6, 5.4e6)
    frequencies_hz = torch.fft.rfftfreq(512, 1 / 16e6)
    band_mask = (frequencies_hz >= low_hz) & (frequencies_hz <= high_hz)
    actual = torch.fft.rfft(recover_sample(f"cases/{name}"), 512, dim=1)
    expected = torch.fft.rfft(truth, 512, dim=1)
    start_s = read_start_time_s(tmp_path / "out.hdf5")
    actual *= torch.exp(-2j * torch.pi * frequencies_hz * start_s)[:, None]
    assert correlation(actual[:, band_mask], expected[:, band_mask]) >= 0.99


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [("connector_order", "order"), ("unstated_subaperture", "walking aperture")],
)
def test_inconsistent_metadata_is_reported(run_cli, tmp_path, name, expected_message):
    message = run_cli("recover", get_sample_path(f"cases/{name}.npz"), "-o", tmp_path / "out.hdf5")
    assert expected_message in message.partition("contradict")[2]


@pytest.mark.parametrize("command", ["recover", "image"])
@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("centre_clock", "crosses the array's centre"),
        ("interleaved_iq", "interleaved I and Q"),
        ("two_voltages", "differ in strength"),
        ("aperture_off_by_one", "1 element lower"),
    ],
)
def test_incorrect_reported_files_are_rejected_with_cause(
    run_cli, tmp_path, command, name, expected_message
):
    input_path = get_sample_path(f"reports/{name}.npz")
    assert expected_message in run_cli(command, input_path, "-o", tmp_path / "out")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["planes", "beams"])
def test_correct_reported_files_are_accepted(name):
    with open_recording(get_sample_path(f"reports/{name}.npz")) as recording:
        assert recording.frame(0).any()
        assert recording.is_consistency_checked


# The record contains the whole chirp only for depths less than 13.5 mm.
@pytest.mark.parametrize(("name", "max_depth_m"), [("ring_down", 1), ("chirp", 0.0135)])
def test_reported_files_match_reference_image(name, max_depth_m):
    images = []
    for stem in (name, "planes_rf"):
        with open_recording(get_sample_path(f"reports/{stem}.npz")) as recording:
            beamformer = Beamformer(recording.acquisition)
            row_mask = (beamformer.grid.z_m > 0.003) & (beamformer.grid.z_m < max_depth_m)
            images.append(beamformer(recording.frame(0))[row_mask])
    assert correlation(*images) > 0.99
