"""Long recordings: an interrupted `recover` resumes, and torchrun distributes the frames."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field, replace

import h5py
import pytest

from dbrefocus import Plan
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io import zea_reader
from dbrefocus.io.partial_result import PartialResult
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.files import RAW_DATA_KEY, write_zea
from tests.support import compute_error_db, make_probe

ACQUISITION = with_sequence(make_probe(8, n_samples=96), "random", 3)
COMPARED_DATASETS = (
    RAW_DATA_KEY,
    *(f"custom/dbrefocus/{name}" for name in ("variance", "iterations", "noise_rms")),
)
N_FRAMES = 9


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Frame 0 is zero and the pulse changes at frame 5, so the tables depend on earlier frames."""
    scene = scenes.heart(206, depth_m=0.017, n_scatterers=1000)
    noiseless_frames = [
        simulate(scene, ACQUISITION, hz, cycles) for hz, cycles in ((4e6, 4), (3e6, 9))
    ]
    frames = [
        add_noise(noiseless_frames[index > 4] * index, seed=index) for index in range(N_FRAMES)
    ]
    return write_zea(tmp_path_factory.mktemp("long") / "in.hdf5", ACQUISITION, frames)


def assert_close_to_single_run(run_cli, source, output, *options):
    assert list(output.parent.iterdir()) == [output]
    expected_path = output.with_name("expected.hdf5")
    assert run_cli("recover", source, "-o", expected_path, *options) == 0
    with h5py.File(output) as actual, h5py.File(expected_path) as expected:
        for name in COMPARED_DATASETS:
            assert max(map(compute_error_db, actual[name][1:], expected[name][1:])) < -70, name


@dataclass
class RecoverySpy:
    """Identifies frames by their seeds, which equal their indices with the default `--seed`."""

    recovered_indices: list[int] = field(default_factory=list)
    interrupt_indices: set[int] = field(default_factory=set)  # each interrupts one run


@pytest.fixture
def spy(monkeypatch):
    """Record the frames that are recovered, and raise KeyboardInterrupt at the requested ones."""
    spy = RecoverySpy()
    recover_frame = Plan._recover_frame

    def record_and_recover_frame(plan, frame):
        seed = frame.seed
        if seed in spy.interrupt_indices:
            spy.interrupt_indices.remove(seed)
            raise KeyboardInterrupt
        spy.recovered_indices.append(seed)
        return recover_frame(plan, frame)

    monkeypatch.setattr(Plan, "_recover_frame", record_and_recover_frame)
    return spy


def test_killed_run_resumes(run_cli, source, tmp_path, spy):
    output = tmp_path / "out.hdf5"
    options = "--iterations", "30"
    process = subprocess.Popen(
        [sys.executable, "-m", "dbrefocus", "recover", source, "-o", output, *options]
    )
    journal = tmp_path / "out.hdf5.unfinished/done-0.jsonl"
    while process.poll() is None and not (journal.exists() and "[2, " in journal.read_text()):
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)
    assert "another run is writing" in run_cli("recover", source, "-o", output, *options)
    process.kill()
    process.wait()
    assert not output.exists()
    journal.write_text(journal.read_text() + '\n[8, "digest", "0a')
    assert run_cli("recover", source, "-o", output, *options) == 0
    assert spy.recovered_indices == list(range(max(spy.recovered_indices[0], 3), N_FRAMES))
    assert_close_to_single_run(run_cli, source, output, *options)


def test_different_options_neither_resume_nor_discard_partial_result(
    run_cli, source, tmp_path, spy
):
    arguments = "recover", source, "-o", tmp_path / "out.hdf5", "--method"
    spy.interrupt_indices |= {4, 6}
    assert run_cli(*arguments, "tikhonov") == 130
    assert "--force to discard" in run_cli(*arguments, "tsvd")
    assert run_cli(*arguments, "tikhonov") == 130
    assert spy.recovered_indices == list(range(6))
    assert run_cli(*arguments, "tsvd", "--force") == 0
    assert spy.recovered_indices[6:] == list(range(N_FRAMES))
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert json.loads(file["custom/dbrefocus/settings"][()])["method"] == "tsvd"
        assert file["custom/dbrefocus/gamma"][()] == pytest.approx([0.01] * N_FRAMES)


def test_unrelated_directory_is_not_modified(run_cli, source, tmp_path):
    directory = tmp_path / "out.hdf5.unfinished"
    directory.mkdir()
    (directory / "notes.txt").write_text("mine")
    assert "in the way" in run_cli("recover", source, "-o", tmp_path / "out.hdf5", "--force")
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def test_two_processes_match_single_process(run_cli, source, tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        "-m",
        "dbrefocus",
        "recover",
        source,
        "--output",
        tmp_path / "out.hdf5",
    ]
    assert subprocess.check_output(command, text=True).count("Wrote") == 1
    assert_close_to_single_run(run_cli, source, tmp_path / "out.hdf5")


def test_read_error_keeps_partial_result_and_resumes(run_cli, source, tmp_path, spy, monkeypatch):
    def read_zea_with_io_error(file, track):
        zea_source = zea_reader.read_zea(file, track)

        def read_frame(frame, rows):
            if frame == 5:
                raise OSError(errno.EIO, "Input/output error")
            return zea_source.read_frame(frame, rows)

        return replace(zea_source, read_frame=read_frame)

    with monkeypatch.context() as patch:
        patch.setattr("dbrefocus.io.formats.read_zea", read_zea_with_io_error)
        assert "reading frame 5 failed" in run_cli("recover", source, "-o", tmp_path / "out.hdf5")
    assert run_cli("recover", source, "-o", tmp_path / "out.hdf5") == 0
    assert spy.recovered_indices == list(range(N_FRAMES))
    assert_close_to_single_run(run_cli, source, tmp_path / "out.hdf5")


@pytest.mark.parametrize("changed_key", [RAW_DATA_KEY, "tracks/track_0/scan/sound_speed", None])
def test_input_is_identified_by_content(run_cli, source, tmp_path, spy, changed_key):
    copy = shutil.copy2(source, tmp_path / "in.hdf5")
    with h5py.File(copy, "r+") as file:
        # Store the samples uncompressed, so that an edit keeps the file size.
        file[RAW_DATA_KEY] = file.pop(RAW_DATA_KEY)[()]
    arguments = "recover", copy, "-o", tmp_path / "out.hdf5", "--method", "tsvd"
    original_stat = copy.stat()
    spy.interrupt_indices.add(4)
    assert run_cli(*arguments) == 130
    if changed_key:
        with h5py.File(copy, "r+") as file:
            index = (2,) if changed_key == RAW_DATA_KEY else ()
            file[changed_key][index] += 1
        os.utime(copy, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
        assert copy.stat().st_size == original_stat.st_size
        assert "another input" in run_cli(*arguments)
    else:
        copy.touch()
        assert run_cli(*arguments) == 0
        assert spy.recovered_indices == list(range(N_FRAMES))


def truncate_file(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite_bytes(path, offset=0):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\x01\x02\x03\x04")


def replace_with_directory(path):
    path.unlink()
    path.mkdir()


def find_frame_offset(temporary_path, name, index):
    with h5py.File(temporary_path, locking=False) as file:
        return file[name].id.get_offset() + index * file[name][0].nbytes


def corrupt_sound_speed(temporary_path):
    with h5py.File(temporary_path) as file:
        offset = file["tracks/track_0/scan/sound_speed"].id.get_offset()
    overwrite_bytes(temporary_path, offset)


@pytest.fixture
def interrupted_arguments(run_cli, source, tmp_path, spy):
    """The arguments of a `tsvd` run that was interrupted after frames 0 to 3."""
    arguments = "recover", source, "-o", tmp_path / "out.hdf5", "--method", "tsvd"
    spy.interrupt_indices.add(4)
    assert run_cli(*arguments) == 130
    spy.recovered_indices.clear()
    return arguments


def assert_equal_to_uninterrupted_run(run_cli, arguments):
    output = arguments[3]
    assert list(output.parent.iterdir()) == [output]
    expected_path = output.with_name("expected.hdf5")
    assert run_cli(*arguments, "-o", expected_path) == 0
    assert output.read_bytes() == expected_path.read_bytes()


@pytest.mark.parametrize(
    ("name", "corrupt_file"),
    [
        ("draft.hdf5", truncate_file),
        ("draft.hdf5", overwrite_bytes),
        ("draft.hdf5", corrupt_sound_speed),
        ("draft.hdf5", replace_with_directory),
        ("dbrefocus-job.json", truncate_file),
        ("dbrefocus-job.json", lambda path: path.write_bytes(b"\xff\xfe\xfd")),
        ("dbrefocus-layout.json", os.remove),
        ("dbrefocus-layout.json", lambda path: path.write_text(path.read_text().replace("9", "8"))),
    ],
)
def test_damaged_file_is_named_and_force_restarts(
    run_cli, tmp_path, interrupted_arguments, name, corrupt_file
):
    path = tmp_path / "out.hdf5.unfinished" / name
    corrupt_file(path)
    message = run_cli(*interrupted_arguments)
    assert f"{path} is damaged" in message
    assert "--force" in message
    assert path.with_name("done-0.jsonl").exists()
    assert run_cli(*interrupted_arguments, "--force") == 0
    assert_equal_to_uninterrupted_run(run_cli, interrupted_arguments)


@pytest.mark.parametrize("name", [RAW_DATA_KEY, "custom/dbrefocus/gamma"])
def test_only_damaged_frame_is_recovered_again(run_cli, tmp_path, interrupted_arguments, spy, name):
    temporary_path = tmp_path / "out.hdf5.unfinished/draft.hdf5"
    overwrite_bytes(temporary_path, find_frame_offset(temporary_path, name, 2))
    assert run_cli(*interrupted_arguments) == 0
    assert spy.recovered_indices == [2, *range(4, N_FRAMES)]
    assert_equal_to_uninterrupted_run(run_cli, interrupted_arguments)


def test_damaged_journal_entries_are_ignored(run_cli, tmp_path, interrupted_arguments, spy):
    journal = tmp_path / "out.hdf5.unfinished/done-0.jsonl"
    lines = journal.read_text().replace("[1, ", "[7, ").replace("[2, ", "[99, ")
    journal.write_text(lines + '\n5\nnull\n[]\n[[], "digest", "", 0]')
    assert run_cli(*interrupted_arguments) == 0
    assert spy.recovered_indices == [1, 2, *range(4, N_FRAMES)]
    assert_equal_to_uninterrupted_run(run_cli, interrupted_arguments)


def test_frame_damaged_during_run_is_not_committed(run_cli, source, tmp_path, monkeypatch):
    arguments = "recover", source, "-o", tmp_path / "out.hdf5", "--method", "tsvd"
    append_entry = PartialResult.append_journal_entry

    def append_entry_and_corrupt_frame(partial_result, rank, index, *entry):
        append_entry(partial_result, rank, index, *entry)
        if index == 5:
            overwrite_bytes(
                partial_result.temporary_path,
                find_frame_offset(partial_result.temporary_path, RAW_DATA_KEY, 1),
            )

    with monkeypatch.context() as patch:
        patch.setattr(PartialResult, "append_journal_entry", append_entry_and_corrupt_frame)
        assert "run the command again" in run_cli(*arguments)
    assert not (tmp_path / "out.hdf5").exists()
    assert run_cli(*arguments) == 0
    assert_equal_to_uninterrupted_run(run_cli, arguments)


def test_damage_in_array_unwritten_by_zero_frame_is_cleared(run_cli, source, tmp_path, spy):
    arguments = "recover", source, "-o", tmp_path / "out.hdf5", "--frames", "0-2", "--samples", 0
    spy.interrupt_indices.add(2)
    assert run_cli(*arguments, "--no-calibrate") == 130
    temporary_path = tmp_path / "out.hdf5.unfinished/draft.hdf5"
    name = "custom/dbrefocus/trust"
    with h5py.File(temporary_path) as file:
        expected = file[name][0].tolist()
    overwrite_bytes(temporary_path, find_frame_offset(temporary_path, name, 0))
    assert run_cli(*arguments, "--no-calibrate") == 0
    with h5py.File(tmp_path / "out.hdf5") as file:
        assert file[name][0].tolist() == expected
