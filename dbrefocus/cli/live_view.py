"""The figure that `dbrefocus live` draws a `Scanner`'s outputs into."""

from collections import deque

from matplotlib.figure import Figure

from dbrefocus.imaging.figure import BModePanels
from dbrefocus.realtime.output import Output
from dbrefocus.realtime.scanner import Scanner

_LATENCY_WINDOW_FRAME_COUNT = 50  # the displayed maximum latency covers this many frames


class LiveView:
    """Draws the B-mode image, its expected error and a status line into any Matplotlib figure.

    Args:
        scanner: Provides the image grid and the count of dropped frames.
        range_db: The displayed dynamic range.
    """

    def __init__(self, figure: Figure, scanner: Scanner, range_db: float) -> None:
        assert scanner.grid
        self._scanner = scanner
        self._panels = BModePanels(figure, scanner.grid, 2, range_db)
        self._status_text = figure.suptitle(" ", parse_math=False)
        self._latencies_ms = deque[float](maxlen=_LATENCY_WINDOW_FRAME_COUNT)

    def show_output(self, output: Output) -> None:
        """Update the figure. After an invalid frame, the previous images stay visible."""
        latency_ms = 1e3 * output.latency_s
        self._latencies_ms.append(latency_ms)
        images = {"B-mode": output.bmode_db, "Expected error": output.uncertainty_db}
        self._panels.set_images(
            {title: image for title, image in images.items() if image is not None}
        )
        self._status_text.set_text(
            f"frame {output.index}, {_format_status(output)}    latency {latency_ms:.0f} ms, "
            f"max {max(self._latencies_ms):.0f}    {self._scanner.dropped} dropped"
        )


def _format_status(output: Output) -> str:
    if output.error:
        return str(output.error)
    status = f"{output.steps} steps"
    if output.is_stale:
        status += ", stale"
    if output.has_contact is False:  # None means that contact was not measured
        status += ", no contact"
    return status
