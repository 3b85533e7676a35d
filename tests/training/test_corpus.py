"""The `simulate` command, which writes a corpus, and its B-mode image inputs."""

import h5py
import imageio.v3 as iio
import numpy as np
import pytest
import torch
import zea

from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.bmode_reader import find_subjects, read_frames
from dbrefocus.simulation.bmode import make_scene_from_bmode
from tests.files import read_frame, write_zea
from tests.support import get_sample_path, make_probe


def make_sector_image(dark_x=0.2):
    """Return a grey sector with a dark disc 0.6 of the way down, a margin and a label."""
    z, x = (np.mgrid[:128, :192] - np.array([12, 100])[:, None, None]) / 100
    grey = 200 * (abs(x) < z) * (np.hypot(x, z) < 1) * (np.hypot(x - dark_x, z - 0.6) > 0.15)
    grey[2:7, 5:25] = 255
    return grey.astype(np.uint8)


@pytest.fixture
def template_path(tmp_path):
    acquisition = with_sequence(make_probe(8, "rf", n_samples=192), "plane", 2)
    return write_zea(tmp_path / "like.hdf5", acquisition, [torch.ones(acquisition.frame_shape)])


def list_subject_names(corpus):
    return sorted(str(path.relative_to(corpus).with_suffix("")) for path in corpus.rglob("*.*"))


def test_corpus_is_split_by_subject_and_extensible(run_cli, template_path, tmp_path):
    complete = tmp_path / "complete"
    extended = tmp_path / "extended"
    for corpus, count in ((complete, 3), (extended, 2), (extended, 3)):
        assert (
            run_cli(
                "simulate",
                "-o",
                corpus,
                "--like",
                template_path,
                "--subjects",
                count,
                "--frames",
                2,
            )
            == 0
        )
    assert (
        list_subject_names(complete)
        == list_subject_names(extended)
        == ["train/000000", "train/000002", "validation/000001"]
    )
    last_subject = "train/000002.hdf5"
    assert torch.equal(
        read_frame(complete / last_subject, 1), read_frame(extended / last_subject, 1)
    )
    assert not torch.equal(
        read_frame(complete / last_subject, 0), read_frame(complete / last_subject, 1)
    )
    assert read_frame(complete / last_subject).shape == (8, 50, 8)
    with zea.File(complete / last_subject) as file:
        file.validate()
    error_message = run_cli(
        "simulate",
        "-o",
        complete,
        "--like",
        template_path,
        "--subjects",
        3,
        "--frames",
        2,
        "--seed",
        1,
    )
    assert "belongs to another corpus" in error_message


def test_scatterer_power_matches_image_brightness():
    scene = make_scene_from_bmode(make_sector_image() / 255, seed=0, depth_m=1.0)
    x, _, z = scene.positions_m.T
    power = (scene.amplitudes / (x**2 + z**2)) ** 2
    dark = power[np.hypot(x - 0.2, z - 0.6) < 0.1].mean()
    bright = power[np.hypot(x + 0.2, z - 0.6) < 0.1].mean()
    assert 10 * np.log10(bright / dark) == pytest.approx(50 * 200 / 255, abs=1)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        (
            "rgba.png",
            np.dstack([make_sector_image()] * 3 + [np.full_like(make_sector_image(), 255)]),
        ),
        ("deep.png", make_sector_image().astype(np.uint16) * 257),
        ("photo.JPG", np.dstack([make_sector_image()] * 3)),
        ("scan.tif", make_sector_image()),
        ("clip.avi", np.stack([np.dstack([make_sector_image()] * 3)] * 3)),
    ],
)
def test_image_formats_decode_to_same_pixels(tmp_path, name, pixels):
    plugin = "FFMPEG" if name.endswith("avi") else "pillow"
    iio.imwrite(tmp_path / name, pixels, plugin=plugin, extension="." + name[-3:].lower())
    (grey,) = read_frames(tmp_path / name, 1)
    assert abs(grey - make_sector_image() / 255).mean() < 0.02


def test_echonet_videos_keep_their_listed_split(run_cli, template_path, tmp_path):
    source = tmp_path / "lvh"
    clip = np.stack([np.dstack([make_sector_image(x)] * 3) for x in (0.2, 0, -0.2)])
    for batch, name in (("Batch1", "0XA"), ("Batch1", "0XB"), ("Batch2", "0XC")):
        (source / batch).mkdir(parents=True, exist_ok=True)
        iio.imwrite(source / batch / f"{name}.avi", clip, plugin="FFMPEG")
    (source / "Batch1" / "._0XA.avi").write_bytes(b"left by macOS")
    (source / "MeasurementsList.csv").write_text(
        ",HashedFileName,Calc,split\r\n0,0XA,IVSd,val\r\n1,0XA,LVIDd,val\r\n"
        "2,0XB,IVSd,test\r\n3,0XC,IVSd,train\r\n",
        encoding="utf-8-sig",
    )
    assert (
        run_cli("simulate", "-o", tmp_path / "c", "--images", source, "--like", template_path) == 0
    )
    assert list_subject_names(tmp_path / "c") == ["test/0XB", "train/0XC", "validation/0XA"]


def test_image_directory_is_one_subject(tmp_path):
    for name in ("ann/1.png", "ann/day 2/1.png", "bob/1.png", "loose.png", "loose.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        iio.imwrite(tmp_path / name, make_sector_image())
    actual = {subject.name: len(subject.paths) for subject in find_subjects(tmp_path)}
    assert actual == {"ann": 2, "bob": 1, "loose": 2}


def test_sample_clip_produces_distinct_frames(run_cli, template_path, tmp_path):
    clip = get_sample_path("measured/echo_clip.npz")
    assert (
        run_cli(
            "simulate",
            "-o",
            tmp_path / "c",
            "--images",
            clip,
            "--like",
            template_path,
            "--frames",
            2,
        )
        == 0
    )
    first, second = (read_frame(tmp_path / "c/train/echo_clip.hdf5", index) for index in (0, 1))
    assert first.any()
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("name", "write_file", "message"),
    [
        ("notes.txt", lambda path: path.write_text("x"), "no B-mode files"),
        ("cut.png", lambda path: path.write_bytes(b"\x89PNG"), "cut.png: cannot be read"),
        ("cut.avi", lambda path: path.write_bytes(b"RIFF"), "cut.avi: cannot be read"),
        (
            "black.png",
            lambda path: iio.imwrite(path, 0 * make_sector_image()),
            "black.png: the image is blank",
        ),
        ("other.npz", lambda path: np.savez(path, pixels=make_sector_image()), "frames"),
        ("pickle.npz", lambda path: np.savez(path, frames=np.array([{}])), "cannot be read"),
    ],
)
def test_invalid_image_error_names_file(
    run_cli, template_path, tmp_path, name, write_file, message
):
    (tmp_path / "in").mkdir()
    write_file(tmp_path / "in" / name)
    assert message in run_cli(
        "simulate", "-o", tmp_path / "c", "--images", tmp_path / "in", "--like", template_path
    )
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize("dataset", [None, "tracks/track_0/data/raw_data", "probe/element_width"])
def test_damaged_subject_is_reported_and_regenerated_after_deletion(
    run_cli, template_path, tmp_path, dataset
):
    arguments = "simulate", "-o", tmp_path / "corpus", "--like", template_path, "--subjects", 1
    assert run_cli(*arguments) == 0
    path = tmp_path / "corpus/train/000000.hdf5"
    intact = path.read_bytes()
    if dataset:
        with h5py.File(path, "r+") as file:
            file[dataset][(0,) * file[dataset].ndim] += 1
    else:
        path.write_bytes(intact[:-100])
    assert f"{path} is damaged" in run_cli(*arguments)
    path.unlink()
    assert run_cli(*arguments) == 0
    assert path.read_bytes() == intact
