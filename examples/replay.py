"""Replay a recording into a Scanner at its frame rate, as the hardware would."""

import argparse
import time
from pathlib import Path

from dbrefocus import InputError, Output, Plan, Scanner
from dbrefocus.io.formats import open_recording


def show_output(output: Output) -> None:
    """Print one status line. A display would draw `bmode_db` and `uncertainty_db` here."""
    status = output.error or f"{output.steps} steps on {output.backend}"
    if output.is_stale:  # the frame ran under a mismatched or fallback model
        status += ", stale"
    if output.has_contact is False:  # None means that contact was not measured
        status += ", no contact"
    print(f"frame {output.index}: {1e3 * output.latency_s:.1f} ms, {status}")


def replay(path: Path, device: str, rate_hz: float | None) -> None:
    """Push the frames of `path` at `rate_hz`, or at the file's rate, and print each output."""
    with open_recording(path) as recording:
        if not rate_hz and not recording.frame_period_s:
            raise InputError(f"{path} does not give its frame rate: pass --rate")
        period_s = 1 / rate_hz if rate_hz else recording.frame_period_s
        plan = Plan(recording.acquisition, device=device)
        with Scanner(plan, budget_ms=1e3 * period_s) as scanner:
            # The first frame builds the tables and captures the CUDA graph.
            show_output(scanner.process(recording.frame(0)))
            start_s = time.perf_counter()
            for frame_index in range(1, recording.n_frames):
                frame = recording.frame(frame_index)
                due_s = start_s + frame_index * period_s
                while (timeout_s := due_s - time.perf_counter()) > 0:
                    if output := scanner.pull(timeout_s):
                        show_output(output)
                scanner.push(frame)
                for output in scanner.ready():
                    show_output(output)
        for output in scanner.ready():
            show_output(output)
    print(f"{recording.n_frames} frames at {1 / period_s:.3g} a second, {scanner.dropped} dropped")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recording", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rate", type=float, help="frames per second; overrides the file's")
    arguments = parser.parse_args()
    try:
        replay(arguments.recording, arguments.device, arguments.rate)
    except InputError as error:
        parser.exit(1, f"error: {error}\n")
