"""`recover`, `inspect` and `validate` on zea files with several tracks or start times."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.files import build_scan_parameters, read_frame, read_result_dataset, write_zea
from tests.support import compute_error_db, make_probe, make_small_wire_scene

FAMILIES_BY_TRACK = {
    "focused_fund": "focused",
    "focused_harm": "focused",
    "wide_fund": "wide",
    "wide_harm": "wide",
    "planewave": "plane",
    "diverging": "diverging",
    "hadamard": "hadamard",
    "random": "random",
}
S5_1_PROBE = make_probe(
    16,
    "rf",
    sampling_frequency_hz=15.625e6,
    demodulation_frequency_hz=3.90625e6,
    n_samples=512,
    pulse_delay_s=0.8e-6,
)
TIME_GAIN = torch.logspace(0, 1, 512)[:, None]


@pytest.fixture(scope="module")
def multitrack_file(tmp_path_factory):
    """The path of a small simulated file, and the multistatic ground truth of its frame 1.

    zea writes the file, in the layout of the paper's in vivo recordings.
    """
    zea = pytest.importorskip("zea")
    path = tmp_path_factory.mktemp("multitrack") / "subject.hdf5"
    scene = scenes.heart(207, 0.02, 600)
    truth = simulate(scene, S5_1_PROBE) * TIME_GAIN
    adc_scale = 2000 / truth.abs().max()
    times_s = np.arange(600) / 250e6 - 0.8e-6
    pulse = np.exp(-((times_s / 2e-7) ** 2)) * np.cos(2 * np.pi * 3.9e6 * times_s)
    waveforms = np.tile(pulse, (16, 1))
    tracks = []
    for label, family in FAMILIES_BY_TRACK.items():
        acquisition = with_sequence(S5_1_PROBE, family, 16)
        frame = add_noise(simulate(scene, acquisition), 40, ramp_db=0) * TIME_GAIN * adc_scale
        scan = build_scan_parameters(acquisition) | {
            "center_frequency": 3.90625e6 / (2 if label.endswith("harm") else 1),
            "tgc_gain_curve": TIME_GAIN[:, 0],
            "waveforms_one_way": waveforms,
            "waveforms_two_way": waveforms,
            "time_to_next_transmit": np.full((3, 16), 1 / 33 / 16),
        }
        raw_data = torch.stack([-frame, frame, frame / 2]).round().short().numpy()[..., None]
        scan = {key: np.float32(np.asarray(value)) for key, value in scan.items()}
        tracks.append({"label": label, "data": {"raw_data": raw_data}, "scan": scan})
    zea.File.create(
        path,
        tracks=tracks,
        probe={"probe_geometry": np.float32(S5_1_PROBE.element_positions_m)},
        metadata={"annotations": {"label": np.array(["early", "middle", "late"])}},
    )
    return path, truth * adc_scale


@pytest.mark.parametrize("label", ["focused_harm", "planewave", "random"])
def test_recover_selects_track_and_frames(run_cli, multitrack_file, tmp_path, label):
    input_path, expected = multitrack_file
    output_path = tmp_path / "out.hdf5"
    assert (
        run_cli("recover", input_path, "-o", output_path, "--track", label, "--frames", "1-2") == 0
    )
    assert compute_error_db(read_frame(output_path, 0), expected) < -25
    assert compute_error_db(read_frame(output_path, 1), expected / 2) < -25
    settings = json.loads(read_result_dataset(output_path, "settings"))
    assert (settings["track"], settings["frames"]) == (label, [1, 2])
    assert read_result_dataset(output_path, "element_delays_s").shape == (2, 16)
    assert read_result_dataset(output_path, "sound_speed_m_s") == pytest.approx([1540] * 2, abs=10)
    with pytest.importorskip("zea").File(output_path) as file:
        file.validate_spec()
        assert list(file["metadata/annotations/label"].asstr()) == ["middle", "late"]
        assert file.load_parameters().t_peak == pytest.approx([0.8e-6] * 16, abs=2e-8)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ([], "8 tracks: pass --track with one of 'focused_fund'"),
        (["--track", "Random"], "no track 'Random'"),
        (["--track", "random", "--frames", "1:5"], "frame 3 does not exist"),
        (["--track", "random", "--frames", "2-1"], "'2-1' is outside"),
        (["--track", "random", "--frames", "0-999999999999"], "1,000,000"),
    ],
)
def test_invalid_track_or_frame_is_reported(
    run_cli, multitrack_file, tmp_path, options, expected_message
):
    input_path, _ = multitrack_file
    assert expected_message in run_cli("recover", input_path, "-o", tmp_path / "out.hdf5", *options)
    assert not list(tmp_path.iterdir())


def test_inspect_describes_every_track(run_cli, multitrack_file, capsys):
    input_path, _ = multitrack_file
    assert run_cli("inspect", input_path) == 0
    tracks = [
        {line[:20].strip(): line[20:] for line in block.splitlines()}
        for block in capsys.readouterr().out.split("\n\n")
    ]
    assert [track["track"] for track in tracks] == list(FAMILIES_BY_TRACK)
    harmonic = tracks[1]
    assert harmonic["transmitted at"] == "1.953 MHz"
    assert float(harmonic["band"].split()[-2]) == pytest.approx(4.2, abs=0.3)
    hadamard = tracks[6]
    assert (hadamard["frames"], hadamard["time gain"]) == ("3 at 33 a second", "20 dB")
    assert float(hadamard["SNR"].split()[1]) == pytest.approx(40, abs=4)
    assert hadamard["rank"].startswith("16 of 16")


def test_validate_ranks_methods_without_ground_truth(run_cli, multitrack_file, capsys):
    input_path, _ = multitrack_file
    assert run_cli("validate", input_path, "--track", "hadamard", "--frame", 1) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "cpu" in line]
    methods = ("wave", "tikhonov", "adjoint", "ramp")
    assert [row[:2] for row in rows] == [["8", method] for method in methods]
    assert float(rows[0][3]) > 0.98
    assert float(rows[0][4]) < -14
    # Hadamard codes are orthogonal, so a linear decoder cannot predict the holdout transmits.
    assert all(float(row[3]) < 0.1 for row in rows[1:])
    assert "cannot keep 16 of 16" in run_cli(
        "validate", input_path, "--track", "random", "--keep", 16
    )


def test_validate_predicts_transmits_with_different_start_times(run_cli, tmp_path, capsys):
    acquisition = replace(
        with_sequence(make_probe(6), "random", 6),
        delays_s=np.zeros((16, 6)),
        apodization=np.random.default_rng(1).normal(size=(16, 6)),
        start_times_s=np.linspace(0, 3.3e-6, 16),
    )
    frame = simulate(make_small_wire_scene(), acquisition)
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame])
    assert run_cli("inspect", input_path) == 0
    assert "6 of 6" in capsys.readouterr().out
    assert run_cli("validate", input_path, "--methods", "tikhonov") == 0
    error_db = float(capsys.readouterr().out.split("cpu")[1].split()[1])
    assert error_db < -35
