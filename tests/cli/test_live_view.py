"""The live view and the replay example flag stale outputs and loss of contact."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from dbrefocus import ImageGrid, Output
from dbrefocus.cli.live_view import LiveView

REPLAY_PATH = Path(__file__).parents[2] / "examples/replay.py"


@pytest.mark.parametrize("is_stale", [False, True])
@pytest.mark.parametrize("has_contact", [None, False, True])
def test_status_line_flags_stale_output_and_lost_contact(capsys, is_stale, has_contact):
    output = Output(
        index=0, backend="cpu", latency_s=0.01, is_stale=is_stale, has_contact=has_contact
    )
    grid = ImageGrid(np.linspace(-0.01, 0.01, 4), np.linspace(0.01, 0.02, 4))
    figure = Figure()
    LiveView(figure, SimpleNamespace(grid=grid, dropped=0), 50).show_output(output)
    runpy.run_path(str(REPLAY_PATH))["show_output"](output)
    for status in (figure.get_suptitle(), capsys.readouterr().out):
        assert ("stale" in status) == is_stale
        assert ("no contact" in status) == (has_contact is False)
