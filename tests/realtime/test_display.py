"""The reference level (`white`, 0 dB) of a scanner's B-mode images."""

import numpy as np
import pytest

from dbrefocus import InputError
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.realtime.support import (
    DIVERGING_ACQUISITION,
    create_linear_scanner,
    simulate_tissue_frame,
)


def test_reference_level_ignores_transient_bright_point():
    tissue = simulate_tissue_frame()
    point_scene = Scene(np.array([[0.002, 0, 0.02]]), np.array([50.0]))
    point = simulate(point_scene, DIVERGING_ACQUISITION)
    scanner = create_linear_scanner()

    # The point is present in frames 2 to 7.
    outputs = [scanner.process(tissue + point * (2 <= index < 8)) for index in range(10)]
    tissue_level = outputs[0].white
    tissue_peak = outputs[0].image.abs().max()
    assert outputs[4].image.abs().max() > 5 * tissue_peak
    assert all(abs(20 * np.log10(output.white / tissue_level)) < 1 for output in outputs)

    # An all-zero frame leaves the level unchanged, but the level follows a persistent gain.
    assert scanner.process(0 * tissue).white == outputs[-1].white
    amplified_levels = [scanner.process(10 * tissue).white for _ in range(30)]
    assert amplified_levels[-1] == pytest.approx(10 * tissue_level, rel=0.15)

    scanner.white = 2 * tissue_level
    fixed_level_output = scanner.process(tissue)
    assert fixed_level_output.white == scanner.white
    expected_peak_db = 20 * np.log10(float(tissue_peak) / fixed_level_output.white)
    assert float(fixed_level_output.bmode_db.max()) == pytest.approx(expected_peak_db, abs=0.01)

    with pytest.raises(InputError, match="must be positive"):
        create_linear_scanner(white=0)
