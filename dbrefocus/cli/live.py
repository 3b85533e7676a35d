"""`dbrefocus live`: replay a recording through a `Scanner`, and display the outputs.

A producer thread simulates the hardware and pushes frames at the frame rate. The main thread pulls
and draws the outputs. An acquisition loop for real hardware has the same structure.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Annotated

import typer
from matplotlib import pyplot
from matplotlib.figure import Figure

from dbrefocus.cli.live_view import LiveView
from dbrefocus.cli.options import Device, Force, Source, Track
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.plan import Plan
from dbrefocus.errors import BadFrameError, InputError
from dbrefocus.imaging.bmode import DYNAMIC_RANGE_DB
from dbrefocus.imaging.figure import IMAGE_SUFFIXES, save_figure
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.formats import open_recording
from dbrefocus.io.recording import Recording
from dbrefocus.realtime.scanner import Scanner

_EVENT_POLL_INTERVAL_S = 0.02  # the longest wait for an output between checks for window events


def live(
    source: Source,
    track: Track = None,
    rate: Annotated[
        float | None, typer.Option(min=0.01, help="Frames per second.", show_default="the file's")
    ] = None,
    budget: Annotated[float | None, typer.Option(help="Time budget per frame, in ms.")] = None,
    loop: Annotated[
        bool, typer.Option("--loop", help="Repeat until the window is closed.")
    ] = False,
    snapshot: Annotated[
        Path | None, typer.Option(help="Save the last view to this file, and open no window.")
    ] = None,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    if loop and snapshot:
        raise InputError("--loop ends when the window is closed, and --snapshot opens none")
    with open_recording(source, track=track) as recording, ExitStack() as stack:
        temporary_path = None
        if snapshot:
            temporary_path = stack.enter_context(
                write_atomically(snapshot, force, source, IMAGE_SUFFIXES)
            )
        period_s = 1 / rate if rate else recording.frame_period_s
        if not period_s:
            raise InputError(f"{source} does not give its frame rate: pass --rate")
        figure = Figure() if snapshot else _open_window()
        plan = Plan(recording.acquisition, device=device)
        time_gain = None if (recording.time_gain == 1).all() else recording.time_gain
        with Scanner(plan, budget_ms=budget, time_gain=time_gain) as scanner:
            _replay_recording(scanner, recording, figure, period_s, loop)
        if temporary_path:
            save_figure(temporary_path, figure)
    print(f"Replayed at {1 / period_s:.3g} frames a second, and dropped {scanner.dropped}")
    if not snapshot and not loop:
        pyplot.show()


def _open_window() -> Figure:
    figure = pyplot.figure("dbrefocus")
    if not figure.canvas.required_interactive_framework:
        raise InputError(
            "no window can be opened: install dbrefocus's 'live' extra on a machine with a "
            "display, or pass --snapshot"
        )
    pyplot.show(block=False)
    return figure


def _replay_recording(
    scanner: Scanner, recording: Recording, figure: Figure, period_s: float, loop: bool
) -> None:
    """Calibrate on the first non-zero frame, and then stream the later frames into `figure`."""
    view = LiveView(figure, scanner, DYNAMIC_RANGE_DB)
    first_index = recording.find_first_nonzero_frame() or 0
    with show_progress("Calibrating"):  # the first frame takes seconds
        view.show_output(scanner.process(recording.read_raw_frame(first_index)))
    stop_event = threading.Event()
    with ThreadPoolExecutor(max_workers=1) as executor:
        producer = executor.submit(
            _push_frames, scanner, recording, first_index + 1, period_s, loop, stop_event
        )
        try:
            _display_outputs(scanner, view, figure, producer.done)
        finally:
            stop_event.set()
        producer.result()


def _push_frames(
    scanner: Scanner,
    recording: Recording,
    start_index: int,
    period_s: float,
    loop: bool,
    stop_event: threading.Event,
) -> None:
    """Push a frame every `period_s`. Real hardware only has to call `push` for each new buffer."""
    start_s = time.perf_counter()
    frame_indices = count(start_index) if loop else range(start_index, recording.n_frames)
    try:
        for frame_index in frame_indices:
            due_s = start_s + (frame_index - start_index) * period_s
            if stop_event.wait(due_s - time.perf_counter()):
                break
            with suppress(BadFrameError):
                scanner.push(recording.read_raw_frame(frame_index % recording.n_frames))
    finally:
        scanner.close()


def _display_outputs(
    scanner: Scanner, view: LiveView, figure: Figure, is_producer_done: Callable[[], bool]
) -> None:
    """Pull and draw outputs until the last one has been drawn, or the window is closed."""
    while not figure.canvas.manager or pyplot.fignum_exists(figure.canvas.manager.num):
        was_producer_done = is_producer_done()  # checked before the pull, so no output is lost
        if output := scanner.pull(_EVENT_POLL_INTERVAL_S):
            view.show_output(output)
            figure.canvas.draw_idle()
        elif was_producer_done:
            return
        figure.canvas.flush_events()
