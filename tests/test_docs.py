"""The commands, links and code examples in the README, docs/ and examples/."""

import re
import runpy
import shlex
import time

import h5py
import numpy as np
import pytest
import torch
import typer

from dbrefocus import Plan
from dbrefocus.cli import build_application
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.scanners import build_verasonics_workspace, make_scanner_acquisition, simulate_adc_counts
from tests.support import (
    DEVICE,
    REPOSITORY_ROOT,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

ACQUISITION = with_sequence(make_probe(8, n_samples=160), "random", 2)
FRAME = simulate(make_small_wire_scene(), ACQUISITION)
PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]


def read_python_blocks(relative_path):
    """Return the concatenated Python code blocks of a Markdown page."""
    text = (REPOSITORY_ROOT / relative_path).read_text()
    return "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def read_commands(page):
    """Return the argument list of each `dbrefocus` command in the shell blocks of `page`."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    return [shlex.split(line, comments=True) for line in re.findall(r"dbrefocus (\w.*)", blocks)]


def read_anchors(page):
    """Return the link anchor of each heading of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_commands_parse_and_links_resolve(page):
    """Other tests run training, export, benchmarks and evaluation, at a smaller size."""
    for name, *arguments in read_commands(page):
        command = typer.main.get_command(build_application()).commands[name]
        assert command.make_context(name, arguments).params
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            assert anchor in read_anchors(path)


def test_usage_page_commands_run(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    acquisition = with_sequence(make_probe(8, n_samples=140), "random", 7)
    frame = simulate(make_small_wire_scene(), acquisition)
    with h5py.File(write_zea("subject.hdf5", acquisition, [frame] * 20), "r+") as file:
        file["tracks/track_0/label"] = "random"
    # The bundled flow weights require this probe.
    flow_acquisition = with_sequence(make_probe(80, n_samples=16), "random", 2)
    commands = [
        command
        for command in read_commands(REPOSITORY_ROOT / "docs/usage.md")
        if command[0] != "demo" and "cuda" not in command
    ]
    assert len(commands) == 10
    for command in commands:
        if "flow" in command:
            write_zea("scan.hdf5", flow_acquisition, [make_gaussian_noise(2, 16, 80)])
        else:
            write_zea("scan.hdf5", acquisition, [frame])
        assert run_cli(*command) == 0, command
    file_names = {path.name for path in tmp_path.iterdir()}
    assert {"out.hdf5", "part.hdf5", "flow.hdf5", "out.png"} < file_names


def test_minimal_file_example_opens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    acquisition = with_sequence(make_probe(8, "rf"), "plane", 3)
    samples = simulate(make_small_wire_scene(), acquisition)
    namespace = {
        "samples": samples,
        "positions_m": acquisition.element_positions_m,
        "delays_s": acquisition.delays_s,
    }
    exec(read_python_blocks("docs/files.md"), namespace)
    with open_recording("scan.npz") as recording:
        assert torch.equal(recording.frame(0), samples)


def test_python_page_examples_run(monkeypatch):
    # The engine checks have separate tests.
    monkeypatch.setattr("dbrefocus.verify.run.build_engine_checks", lambda device: [])
    namespace = {}
    exec(read_python_blocks("docs/python.md"), namespace)
    assert namespace["image_db"].max() == 0
    assert namespace["conventional"].shape == (160, 160)
    assert correlation(namespace["masked"].mean, namespace["result"].mean) > 0.97
    assert namespace["drawn"].samples.shape == (2, 32, 800, 32)


def test_readme_scanner_example_runs():
    counts = (torch.view_as_real(FRAME) * (3e4 / FRAME.abs().max())).short().numpy()
    show_calls = []

    def generate_frames():
        deadline_s = time.monotonic() + 120
        while not show_calls and time.monotonic() < deadline_s:
            yield counts
            time.sleep(0.1)

    namespace = {
        "acquisition": ACQUISITION,
        "frames": generate_frames(),
        "show": lambda *arguments: show_calls.append(arguments),
    }
    exec(read_python_blocks("README.md").replace('"cuda"', repr(DEVICE)), namespace)
    mean, image_db, uncertainty_db = show_calls[0]
    assert mean.shape == (8, 160, 8)
    assert image_db.max() == 0 > uncertainty_db.max()


def test_raw_buffer_example_runs():
    acquisition = make_scanner_acquisition("rf")
    frame = simulate_adc_counts(acquisition)
    structs = build_verasonics_workspace(acquisition, [frame])
    namespace = {"structs": structs, "buffer": structs["RcvData"][0, 0]}
    exec(read_python_blocks("docs/hardware.md").replace('"cuda"', repr(DEVICE)), namespace)
    expected = Plan(acquisition, device=DEVICE)(frame).mean
    assert correlation(namespace["out"].mean, expected) > 0.99


def test_replay_example_reports_frame_rate_and_dropped_frames(tmp_path, capsys):
    intervals_s = np.full((6, 2), 0.02)
    path = write_zea(
        tmp_path / "in.hdf5", ACQUISITION, [FRAME] * 6, time_to_next_transmit=intervals_s
    )
    replay = runpy.run_path(str(REPOSITORY_ROOT / "examples/replay.py"))["replay"]
    replay(path, DEVICE, None)
    *frame_lines, summary = capsys.readouterr().out.splitlines()
    assert frame_lines[-1].startswith("frame 5:")
    assert summary == f"6 frames at 25 a second, {6 - len(frame_lines)} dropped"
