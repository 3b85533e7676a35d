"""Malformed, truncated and oversized input files, and failed writes of the output."""

import subprocess
import sys
import zipfile

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.io.test_formats import (
    build_acquisition_variables,
    make_diverging_acquisition,
    save_flat_zea,
    save_mat,
    save_mat_73,
    save_npz,
)
from tests.support import make_small_wire_scene

ACQUISITION = make_diverging_acquisition("rf")


def write_oversized_npz(path, shape=(10**4, 4000, 60000, 256)):
    """Write an archive whose `raw_data` has a header that declares `shape`, and no data."""
    with zipfile.ZipFile(path, "w") as archive, archive.open("raw_data.npy", "w") as member:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)


def write_oversized_mat(path):
    """Write a small MATLAB 7 file, then enlarge the shape that its header declares."""
    savemat(path, {"raw_data": np.zeros((11, 12, 13))})
    true_shape = np.int32([11, 12, 13]).tobytes()
    declared_shape = np.int32([60000, 60000, 4000]).tobytes()
    path.write_bytes(path.read_bytes().replace(true_shape, declared_shape))


def make_oversized_writer(save_file, key, shape):
    """Return a writer of an HDF5 file whose dataset `key` declares `shape` and stores no chunks."""

    def write_file(path):
        frames = np.ones((1, 5, 200, 9), np.float32)
        save_file(path, frames, build_acquisition_variables(ACQUISITION))
        with h5py.File(path, "r+") as file:
            del file[key]
            file.create_dataset(key, shape, np.float32, chunks=True)

    return write_file


def make_truncating_writer(save_file):
    """Return a writer that keeps only the first 30,000 bytes of a valid file."""

    def write_file(path):
        frames = np.random.default_rng(0).random((1, 5, 200, 9))
        save_file(path, frames, build_acquisition_variables(ACQUISITION))
        path.write_bytes(path.read_bytes()[:30000])

    return write_file


@pytest.mark.parametrize(
    ("file_name", "write_file", "expected_message"),
    [
        ("a.npz", write_oversized_npz, "GiB"),
        ("a.npz", lambda path: write_oversized_npz(path, (2, 10**7, 4)), "samples is outside"),
        ("a.mat", write_oversized_mat, "GiB"),
        ("a.mat", make_oversized_writer(save_mat_73, "t0_delays", (10**6, 10**6)), "far beyond"),
        (
            "a.mat",
            make_oversized_writer(save_mat_73, "raw_data", (5, 9, 10**10)),
            "samples is outside",
        ),
        (
            "a.hdf5",
            make_oversized_writer(save_flat_zea, "data/raw_data", (10**12, 5, 200, 9, 1)),
            "is free",
        ),
        (
            "a.hdf5",
            make_oversized_writer(save_flat_zea, "scan/probe_geometry", (10**11, 3)),
            "far beyond",
        ),
        ("a.npz", lambda path: np.savez(path, raw_data=np.array([[{}]])), "must hold numbers"),
        ("a.npz", lambda path: np.savez(path, rf=np.ones((9, 9))), "no variable raw_data"),
        ("a.mat", lambda path: savemat(path, {"raw_data": {"x": 1}}), "not a struct"),
        ("a.npz", make_truncating_writer(save_npz), "damaged"),
        ("a.mat", make_truncating_writer(save_mat), "a.mat: "),
        ("a.mat", lambda path: path.write_bytes(b""), "damaged"),
    ],
)
def test_malformed_or_oversized_file_is_rejected_in_one_line(
    run_cli, tmp_path, file_name, write_file, expected_message
):
    input_path = tmp_path / file_name
    write_file(input_path)
    message = run_cli("recover", input_path, "-o", tmp_path / "out.hdf5")
    assert expected_message in message
    assert "\n" not in message
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize("command", ["recover", "image"])
def test_failed_write_preserves_input_and_previous_output(tmp_path, command):
    """A file size limit on the child process simulates a full disk."""
    resource = pytest.importorskip("resource")
    frame = simulate(make_small_wire_scene(), ACQUISITION)
    input_path = write_zea(tmp_path / "in.hdf5", ACQUISITION, [frame])
    input_bytes = input_path.read_bytes()
    output_path = tmp_path / "out"
    output_path.write_text("earlier")
    set_limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (30000, 30000))"
    script = f"from dbrefocus.cli import main; {set_limit}; main()"
    process = subprocess.run(
        [sys.executable, "-c", script, command, input_path, "-o", output_path, "--force"],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "too large" in process.stderr
    assert input_path.read_bytes() == input_bytes
    assert output_path.read_text() == "earlier"
    assert set(tmp_path.iterdir()) == {input_path, output_path}
