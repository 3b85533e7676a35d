"""Image and cine files are written atomically, and cines play at the requested frame rate."""

import weakref
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from dbrefocus.imaging.cine import write_gif, write_mp4
from dbrefocus.imaging.figure import CINE_SUFFIXES, IMAGE_SUFFIXES
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.support import make_probe, make_small_wire_scene

#: One suffix per file format: ".jpeg" and ".tif" are aliases.
OUTPUT_SUFFIXES = [*CINE_SUFFIXES, *sorted(set(IMAGE_SUFFIXES) - {".jpeg", ".tif"})]


@contextmanager
def limit_file_size(size_bytes):
    """Truncate a write that crosses `size_bytes` and fail later ones, as a full disk does."""
    resource = pytest.importorskip("resource")
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


def make_random_image(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (16, 24), np.uint8))


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_truncated_write_keeps_existing_file(run_cli, tmp_path, capsys, suffix):
    probe = make_probe(4)
    frame = simulate(make_small_wire_scene(), probe)
    input_path = write_zea(tmp_path / "in.hdf5", probe, torch.stack([frame, 2 * frame]), t_peak=0)
    output_path = tmp_path / f"out{suffix}"
    assert run_cli("image", input_path, "-o", output_path) == 0
    expected = output_path.read_bytes()

    with limit_file_size(len(expected) - 200):
        message = run_cli("image", input_path, "-o", output_path, "--force")
    assert output_path.name in str(message)
    assert output_path.read_bytes() == expected
    assert set(tmp_path.iterdir()) == {input_path, output_path}
    assert capsys.readouterr().out.count("Wrote") == 1


@pytest.mark.parametrize("rate_hz", [1, 15, 26, 33.4, 40, 50])
def test_gif_has_requested_rate_and_exact_pixels(tmp_path, rate_hz):
    path = tmp_path / "cine.gif"
    write_gif(path, map(make_random_image, range(30)), rate_hz)
    durations_ms = []
    with Image.open(path) as gif:
        assert gif.info["loop"] == 0
        for index, frame in enumerate(ImageSequence.Iterator(gif)):
            assert np.array_equal(frame.convert("L"), make_random_image(index))
            durations_ms.append(frame.info["duration"])
    expected_end_times_ms = np.arange(1, 31) * 1e3 / rate_hz
    assert np.cumsum(durations_ms) == pytest.approx(expected_end_times_ms, abs=5.01)
    assert min(durations_ms) >= 20  # browsers lengthen shorter frames


@pytest.mark.parametrize("write_cine", [write_gif, write_mp4])
def test_cine_writer_streams_frames(tmp_path, write_cine):
    path = tmp_path / "cine"
    frame_references = []

    def generate_frames():
        for index in range(1000):
            live_frame_count = sum(reference() is not None for reference in frame_references)
            assert live_frame_count <= 2
            frame = make_random_image(index)
            frame_references.append(weakref.ref(frame))
            yield frame
        assert write_cine is write_mp4 or path.stat().st_size > 0

    write_cine(path, generate_frames(), 25)
    assert len(frame_references) == 1000
