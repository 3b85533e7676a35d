"""The `recover`, `image` and `demo` commands: results, invalid inputs and output files."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from matplotlib.image import imread

from dbrefocus import InputError
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.simulator import simulate
from tests.files import RAW_DATA_KEY, SCAN_GROUP, read_frame, read_result_dataset, write_zea
from tests.support import (
    compute_error_db,
    make_probe,
    make_small_heart_scene,
    make_small_wire_scene,
    requires_gpu,
)

ACQUISITION = with_sequence(make_probe(8, "rf"), "hadamard", 8)
FRAME = simulate(make_small_wire_scene(), ACQUISITION)
TRUTH = simulate(make_small_wire_scene(), ACQUISITION.to_multistatic())


@pytest.fixture
def source(tmp_path):
    return write_zea(tmp_path / "in [1] $é$.hdf5", ACQUISITION, [FRAME, -2 * FRAME])


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.hdf5"


def test_recover_writes_every_frame_with_variance_and_settings(run_cli, source, output):
    assert run_cli("recover", source, "-o", output) == 0
    assert compute_error_db(read_frame(output, 0), TRUTH) < -60
    assert compute_error_db(read_frame(output, 1), -2 * TRUTH) < -60
    with h5py.File(output) as file:
        result_group = file["custom/dbrefocus"]
        settings = json.loads(result_group["settings"][()])
        assert result_group["format_version"][()] == 1
        assert result_group["variance"].shape == (2, 8, 769, 8)
    assert settings["method"] == "wave"
    assert settings["backend"] == "cpu"
    assert settings["source"] == source.name


def test_recover_accepts_transmit_indices_in_any_order(run_cli, source, output, tmp_path):
    assert (
        run_cli("recover", source, "-o", output, "--transmits", "6, 0,3", "--method", "adjoint")
        == 0
    )
    codes = torch.from_numpy(ACQUISITION.apodization[[0, 3, 6]]).float()
    expected = torch.einsum("ke,knr->enr", codes, FRAME[[0, 3, 6]])
    assert compute_error_db(read_frame(output), expected) < -100


def test_recover_preserves_scale_of_integer_samples(run_cli, tmp_path, output):
    scale = 32767 / FRAME.abs().max()
    source = write_zea(tmp_path / "in.hdf5", ACQUISITION, [(FRAME * scale).round().short()])
    assert run_cli("recover", source, "-o", output) == 0
    assert compute_error_db(read_frame(output), TRUTH * scale) < -60


def test_time_gain_and_channel_order_do_not_change_the_result(run_cli, tmp_path, output):
    rng = np.random.default_rng(0)
    acquisition = replace(ACQUISITION, delays_s=np.tile(np.arange(8) * 4e-7, (8, 1)))
    gain = torch.logspace(0, 2, 769)[:, None]
    order = np.stack([rng.permutation(8) for _ in range(8)])
    amplified_frame = simulate(make_small_wire_scene(), acquisition) * gain
    frame = amplified_frame.take_along_dim(torch.tensor(order)[:, None], 2)
    source = write_zea(
        tmp_path / "in.hdf5",
        acquisition,
        [frame],
        tgc_gain_curve=gain[:, 0],
        rx_aperture_indices=order,
        demodulation_frequency=np.full(8, 4e6),
    )
    assert run_cli("recover", source, "-o", output) == 0
    assert compute_error_db(read_frame(output), TRUTH * gain) < -40


def make_dataset_editor(name, change):
    """Return a function that applies `change` to dataset `name`, or deletes it for None."""

    def edit_dataset(path):
        with h5py.File(path, "r+") as file:
            value = change(file[name][()]) if change else None
            del file[name]
            if change:
                file[name] = value

    return edit_dataset


def insert_nan_in_first_frame(raw):
    raw[0, 2, 5] = np.nan
    return raw


def declare_oversized_dataset(path):
    with h5py.File(path, "r+") as file:
        del file[RAW_DATA_KEY]
        file.create_dataset(RAW_DATA_KEY, (1, 8, 10**10, 8, 1), np.float32, chunks=True)


def corrupt_samples(path):
    with h5py.File(path) as file:
        offset = file[RAW_DATA_KEY].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 4)


@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (lambda path: path.unlink(), "no such file"),
        (lambda path: path.write_bytes(b""), "not an HDF5 file"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "truncated"),
        (declare_oversized_dataset, "samples is outside the supported"),
        (lambda path: h5py.File(path, "w").close(), "not a zea"),
        (make_dataset_editor(f"{SCAN_GROUP}/t0_delays", None), "t0_delays is missing"),
        (
            make_dataset_editor(f"{SCAN_GROUP}/t0_delays", lambda x: x[:5]),
            "t0_delays has shape (5, 8)",
        ),
        (make_dataset_editor(f"{SCAN_GROUP}/t0_delays", lambda x: x + 2.5), "largest delay"),
        (make_dataset_editor(f"{SCAN_GROUP}/tx_apodizations", lambda x: 0 * x), "no element fires"),
        (
            make_dataset_editor(f"{SCAN_GROUP}/sampling_frequency", lambda x: "fast"),
            "must hold real numbers",
        ),
        (
            make_dataset_editor(f"{SCAN_GROUP}/sampling_frequency", lambda x: 16.0),
            "sampling frequency is 16",
        ),
        (
            make_dataset_editor(f"{SCAN_GROUP}/center_frequency", lambda x: x + np.arange(8) * 1e5),
            "differs between",
        ),
        (make_dataset_editor("probe/probe_geometry", lambda x: x * 1e3), "probe size"),
        (make_dataset_editor("probe/probe_geometry", lambda x: x[:7]), "8 receivers"),
        (make_dataset_editor(RAW_DATA_KEY, lambda x: x[..., 0]), "raw_data has shape"),
        (make_dataset_editor(RAW_DATA_KEY, lambda x: x * np.nan), "frame 1 contains non-finite"),
    ],
)
def test_invalid_file_gives_one_line_error_and_keeps_output(
    run_cli, source, output, corrupt_file, expected_message
):
    corrupt_file(source)
    output.write_text("earlier")
    message = run_cli("recover", source, "-o", output, "--force")
    assert expected_message in message
    assert "\n" not in message
    assert output.read_text() == "earlier"
    assert set(output.parent.iterdir()) <= {source, output}


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--transmits", "0,8"], "transmit 8 does not exist"),
        (["--transmits", "1,1"], "twice"),
        (["--transmits", "a"], "whole numbers"),
        (["--samples", "-1"], "samples must be"),
        (["--samples", "2", "--method", "tsvd"], "no posterior"),
        (["--device", "cuda:77"], "not available"),
    ],
)
def test_invalid_option_is_named_in_error(run_cli, source, output, options, expected_message):
    assert expected_message in run_cli("recover", source, "-o", output, *options)
    assert not output.exists()


@pytest.mark.parametrize("command", ["recover", "image"])
def test_existing_output_is_replaced_only_with_force(run_cli, source, output, command):
    output = output.with_suffix("")
    output.write_text("earlier")
    assert "--force" in run_cli(command, source, "-o", output)
    assert output.read_text() == "earlier"
    assert "is the input" in run_cli(command, source, "-o", source, "--force")
    assert "does not exist" in run_cli(command, source, "-o", output.parent / "nowhere" / "x")
    output.chmod(0o600)
    assert run_cli(command, source, "-o", output, "--force") == 0
    assert output.stat().st_mode & 0o777 == 0o600
    assert output.read_bytes()[1:4] in (b"HDF", b"PNG")


def test_subprocess_fails_without_traceback(output):
    command = [sys.executable, "-m", "dbrefocus", "recover", "absent.hdf5", "-o", output]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (1, "error: absent.hdf5: no such file\n")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_run_interrupted_in_first_frame_leaves_no_files(source, output, signal_number):
    options = "--transmits", "0,1", "--iterations", "100000"
    process = subprocess.Popen(
        [sys.executable, "-m", "dbrefocus", "recover", source, "-o", output, *options],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not list(output.parent.glob("*/dbrefocus-job.json")):
        time.sleep(0.05)
    time.sleep(2)
    process.send_signal(signal_number)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 130
    assert b"Traceback" not in errors
    assert list(output.parent.iterdir()) == [source]


def test_image_draws_requested_frame(run_cli, tmp_path):
    source = write_zea(tmp_path / "in.hdf5", ACQUISITION, [0 * FRAME, FRAME])
    for frame in (0, 1):
        assert run_cli("image", source, "-o", tmp_path / f"{frame}.png", "--frame", frame) == 0
    zero_image = imread(tmp_path / "0.png")[..., 0]
    wire_image = imread(tmp_path / "1.png")[..., 0]
    assert ((zero_image == 0) & (wire_image > 0.7)).sum() > 300
    assert "frame 2 does not exist" in run_cli(
        "image", source, "-o", tmp_path / "x.png", "--frame", 2
    )


def test_demo_prints_scores_and_saves_figure(run_cli, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dbrefocus.cli.demo.phased_array", make_probe)
    monkeypatch.setattr("dbrefocus.cli.demo.heart", make_small_heart_scene)
    monkeypatch.chdir(tmp_path)
    assert run_cli("demo") == 0
    rows = [line.split("│") for line in capsys.readouterr().out.splitlines() if "cpu" in line]
    correlations = {row[1].strip(): float(row[3]) for row in rows}
    assert correlations["wave"] > 0.96
    assert correlations["tikhonov"] < 0.4
    height, width, _ = imread("demo.png").shape
    assert width > 4 * height


@pytest.mark.parametrize("method", ["wave", "tikhonov"])
@pytest.mark.parametrize(
    ("corrupt_file", "expected_message"),
    [
        (
            make_dataset_editor(RAW_DATA_KEY, insert_nan_in_first_frame),
            "frame 0 contains non-finite",
        ),
        (corrupt_samples, "frame 0 is damaged"),
    ],
)
def test_invalid_frame_keeps_its_index_and_affects_no_other_frame(
    run_cli, source, output, corrupt_file, expected_message, method
):
    with h5py.File(source, "r+") as file:
        raw = file.pop(RAW_DATA_KEY)[()]
        file.create_dataset(RAW_DATA_KEY, data=raw, chunks=(1, *raw.shape[1:]), compression="gzip")
    corrupt_file(source)
    assert expected_message in run_cli("recover", source, "-o", output, "--method", method)
    assert set(output.parent.iterdir()) == {source, output}
    assert read_result_dataset(output, "valid").tolist() == [0, 1]
    assert read_frame(output, 0).isnan().all()
    assert compute_error_db(read_frame(output, 1), -2 * TRUTH) < -60
    assert "marked invalid" in run_cli("image", output, "-o", output.with_suffix(".png"))
    assert run_cli("image", output, "-o", output.with_suffix(".png"), "--frame", 1) == 0


@pytest.mark.parametrize(
    ("command", "name", "magic_bytes"),
    [
        *(("recover", f"x.{suffix}", None) for suffix in ("npz", "png")),
        *(("image", f"x.{suffix}", None) for suffix in ("avi", "hdf5")),
        ("recover", "x.mat", b"MATLAB 7.3"),
        ("recover", "x.UFF", b"\x89HDF"),
        ("image", "x.gif", b"GIF8"),
        ("recover", "x.h5", b"\x89HDF"),
        ("image", "x.JPG", b"\xff\xd8"),
        ("image", "x.pdf", b"%PDF"),
    ],
)
def test_output_format_matches_suffix_or_is_rejected(
    run_cli, source, tmp_path, command, name, magic_bytes
):
    exit_status = run_cli(command, source, "-o", tmp_path / name)
    if magic_bytes:
        assert (tmp_path / name).read_bytes().startswith(magic_bytes)
    else:
        assert f"cannot write {name[1:]} files" in exit_status
        assert list(tmp_path.iterdir()) == [source]


def test_cli_supports_cp1252_console_and_latin_1_file_name(source, tmp_path):
    latin_1_path = source.rename(tmp_path / os.fsdecode(b"caf\xe9.hdf5"))
    for arguments in (
        ["recover", "--help"],
        ["image", latin_1_path, "-o", latin_1_path.with_suffix(".png")],
    ):
        process = subprocess.run(
            [sys.executable, "-m", "dbrefocus", *arguments],
            capture_output=True,
            env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        )
        assert process.returncode == 0, process.stderr
    assert latin_1_path.with_suffix(".png").exists()


@pytest.mark.parametrize(
    "exhaust_memory",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        pytest.param(lambda: torch.empty(2**42, device="cuda"), marks=requires_gpu),
    ],
)
def test_out_of_memory_gives_one_line_error(run_cli, source, output, monkeypatch, exhaust_memory):
    monkeypatch.setattr("dbrefocus.Plan._recover_frame", lambda *args, **kwargs: exhaust_memory())
    message = run_cli("recover", source, "-o", output)
    assert message.startswith("error: out of memory")
    assert "\n" not in message


def test_check_memory_respects_process_limit(monkeypatch):
    check_memory("this", 2**30)
    monkeypatch.setattr("psutil.Process.rlimit", lambda *_: (2**29, -1))
    with pytest.raises(InputError, match=r"may use 0\.5 GiB"):
        check_memory("this", 2**30)
