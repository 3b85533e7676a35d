"""Output formats and views: MATLAB and UFF files, cines, uncertainty, zoom and the live view."""

import subprocess
import sys
from dataclasses import asdict, replace

import h5py
import imageio.v3 as imageio
import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, ImageGrid
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.files import read_frame, read_result_dataset, write_zea
from tests.support import (
    compute_error_db,
    make_convex_probe,
    make_probe,
    make_small_heart_scene,
    make_small_wire_scene,
)

ACQUISITION = with_sequence(make_probe(16, n_samples=150), "random", 3)
NOISELESS_FRAME = simulate(make_small_heart_scene(), ACQUISITION)


@pytest.mark.parametrize("suffix", [".mat", ".uff"])
@pytest.mark.parametrize(
    "probe",
    [
        make_probe(9),
        make_convex_probe(9, 0.01, is_iq=False, sampling_frequency_hz=16e6, n_samples=600),
    ],
    ids=["iq", "convex_rf"],
)
def test_converted_result_equals_zea_result(run_cli, tmp_path, suffix, probe):
    acquisition = replace(with_sequence(probe, "random", 3), start_times_s=np.full(3, 2.1e-6))
    frames = [
        add_noise(simulate(make_small_wire_scene(), acquisition), 20, seed) for seed in range(3)
    ]
    frames[1] = frames[1] * torch.nan
    gain = np.linspace(1, 3, probe.n_samples)
    source = write_zea(
        tmp_path / "in.hdf5",
        acquisition,
        frames,
        tgc_gain_curve=gain,
        time_to_next_transmit=np.full((3, 3), 0.01),
    )
    for name in ("out.hdf5", f"out{suffix}"):
        assert "frame 1 contains non-finite" in run_cli("recover", source, "-o", tmp_path / name)
    assert {path.name for path in tmp_path.iterdir()} == {"in.hdf5", "out.hdf5", f"out{suffix}"}
    with (
        open_recording(tmp_path / "out.hdf5") as zea,
        open_recording(tmp_path / f"out{suffix}") as converted,
    ):
        assert compute_error_db(converted.frame(2), zea.frame(2)) < -100
        assert converted.frame_period_s == pytest.approx(zea.frame_period_s)
        assert converted.calibration(1) is None
        assert asdict(converted.calibration(2)).keys() == asdict(zea.calibration(2)).keys()
        assert np.allclose(converted.calibration(2).trust, zea.calibration(2).trust)
        grid = ImageGrid.from_acquisition(zea.acquisition)
        expected, actual = (
            Beamformer(result.acquisition, grid, calibration=result.calibration(0))(result.frame(0))
            for result in (zea, converted)
        )
        assert compute_error_db(actual, expected) < -50
    assert (
        run_cli("image", tmp_path / f"out{suffix}", "--uncertainty", "-o", tmp_path / "out.png")
        == 0
    )

    samples = read_frame(tmp_path / "out.hdf5", 2).permute(1, 2, 0)
    if suffix == ".mat":
        variables = pytest.importorskip("pymatreader").read_mat(tmp_path / "out.mat")
        assert np.array_equal(variables["raw_data"][..., 2], samples)
        variance = read_result_dataset(tmp_path / "out.hdf5", "variance")[2].transpose(1, 2, 0)
        assert np.array_equal(variables["dbrefocus"]["variance"][..., 2], variance)
        assert '"method": "wave"' in variables["dbrefocus"]["settings"]
    else:
        pyuff = pytest.importorskip("pyuff_ustb")
        channel_data = pyuff.Uff(str(tmp_path / "out.uff")).read("channel_data")
        assert np.allclose(abs(channel_data.data[..., 2]), abs(samples), rtol=1e-5)
        assert np.allclose(
            [wave.source.xyz for wave in channel_data.sequence],
            probe.element_positions_m,
            atol=1e-8,
        )


def test_drawn_uncertainty_matches_image_error(run_cli, tmp_path, monkeypatch):
    source = write_zea(tmp_path / "in.hdf5", ACQUISITION, [add_noise(NOISELESS_FRAME)], t_peak=0)
    result = tmp_path / "out.hdf5"
    assert run_cli("recover", source, "-o", result) == 0
    saved_figures = []

    def capture_panels(path, grid, panels_db, range_db):
        saved_figures.append((grid, panels_db))
        path.touch()

    monkeypatch.setattr("dbrefocus.cli.image.save_panels", capture_panels)
    options = "--uncertainty", "--zoom", "-4,4,8,24", "--dynamic-range", 90
    assert run_cli("image", result, *options, "-o", tmp_path / "a.png") == 0
    grid, panels_db = saved_figures[0]
    image_db, deviation_db = panels_db.values()
    assert (grid.x_m[0], grid.z_m[-1], image_db.shape) == (-0.004, 0.024, (500, 250))
    beamformer = Beamformer(ACQUISITION.to_multistatic(), grid)
    actual = beamformer(read_frame(result))
    truth = beamformer(simulate(make_small_heart_scene(), ACQUISITION.to_multistatic()))
    drawn_db = 10 * ((10 ** (deviation_db / 10)).mean() / (10 ** (image_db / 10)).mean()).log10()
    assert abs(drawn_db - compute_error_db(truth, actual)) < 2
    assert "stores no uncertainty" in run_cli(
        "image", source, "--uncertainty", "-o", tmp_path / "b.png"
    )
    with h5py.File(result, "r+") as file:
        del file["custom/dbrefocus/deviation"]
    assert run_cli("image", result, "-o", tmp_path / "b.png") == 0


@pytest.fixture
def cine(tmp_path):
    point = simulate(Scene(np.array([[0.002, 0, 0.02]]), np.array([30.0])), ACQUISITION)
    frames = [
        add_noise(NOISELESS_FRAME, 20),
        add_noise(NOISELESS_FRAME, 20) + point,
        NOISELESS_FRAME * torch.nan,
        add_noise(NOISELESS_FRAME, 20),
    ]
    return write_zea(
        tmp_path / "in.hdf5", ACQUISITION, frames, time_to_next_transmit=np.full((4, 3), 0.1 / 3)
    )


@pytest.mark.parametrize("suffix", [".gif", ".mp4"])
def test_cine_has_stable_level_and_black_invalid_frame(run_cli, cine, suffix):
    path = cine.with_suffix(suffix)
    assert run_cli("image", cine, "-o", path) == 0
    frames = np.stack([frame[..., :3] for frame in imageio.imiter(path)]).mean(axis=3)
    rows, columns = (slice(n * 3 // 10, n * 4 // 10) for n in frames.shape[1:])
    levels = frames[:, rows, columns].mean(axis=(1, 2))  # above the point
    assert len(levels) == 4
    assert levels[2] < 3 < 50 < levels[0]
    assert abs(levels[[1, 3]] - levels[0]).max() < 8
    metadata = imageio.immeta(path)
    assert metadata["duration"] == 100 if suffix == ".gif" else metadata["fps"] == pytest.approx(10)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["-o", "a.png", "--zoom", "1,2,3"], "left,right,top,bottom"),
        (["-o", "a.png", "--zoom", "2,1,3,4"], "from left to right"),
        (["-o", "a.png", "--zoom", "-5,5,300,400"], "outside the image"),
        (["-o", "a.png", "--frames", "0-2"], "a cine"),
        (["-o", "a.gif", "--frames", "0-9"], "frame 4 does not exist"),
    ],
)
def test_image_rejects_invalid_options(run_cli, cine, monkeypatch, options, expected_message):
    monkeypatch.chdir(cine.parent)
    assert expected_message in run_cli("image", cine, *options)
    assert list(cine.parent.iterdir()) == [cine]


def test_live_snapshot_shows_last_frame(run_cli, cine, monkeypatch, capsys):
    figures = []

    def capture_figure(path, figure):
        figures.append(figure)
        figure.savefig(path)

    monkeypatch.setattr("dbrefocus.cli.live.save_figure", capture_figure)
    assert run_cli("live", cine, "--snapshot", cine.with_suffix(".png"), "--rate", 50) == 0
    assert "Replayed at 50 frames a second" in capsys.readouterr().out
    status = figures[0].get_suptitle()
    assert status.startswith("frame 2,")  # the invalid frame was never pushed
    assert "latency" in status
    assert "0 dropped" in status
    image_db, uncertainty_db = (axes.images[0].get_array() for axes in figures[0].axes[:2])
    assert image_db.max() == 0 > uncertainty_db.max() > -50
    monkeypatch.setattr("matplotlib.pyplot.figure", lambda name: figures[0])
    assert "'live' extra" in run_cli("live", cine)


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dbrefocus", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "recover" in process.stdout
    assert "torch" not in process.stderr
