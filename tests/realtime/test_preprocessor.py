"""A scanner's frame preprocessing: time gain removal, and cropping to the depths of a region."""

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, ImageGrid, InputError, Plan, Scanner
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.realtime.support import (
    DIVERGING_ACQUISITION,
    create_linear_scanner,
    simulate_tissue_frame,
)
from tests.support import DEVICE, compute_error_db, make_probe, make_small_heart_scene


def test_time_gain_is_removed_from_data_and_reapplied_to_images():
    frame = simulate_tissue_frame()
    gain = torch.logspace(0, 2, 200)[:, None]
    without_gain = create_linear_scanner().process(frame)
    actual = create_linear_scanner(time_gain=gain[:, 0].tolist()).process(frame * gain)
    assert compute_error_db(actual.mean, without_gain.mean) < -80

    beamformer = Beamformer(DIVERGING_ACQUISITION.to_multistatic())
    expected_image = beamformer(without_gain.mean.cpu() * gain)
    assert compute_error_db(actual.image, expected_image) < -80
    expected_bmode_db = (20 * (expected_image.abs() / actual.white).log10()).clamp(-50, 0)
    assert (actual.bmode_db.cpu() - expected_bmode_db).abs().max() < 0.1

    for invalid_gain in ([1.0] * 199, [-1.0] * 200, [np.nan] * 200):
        with pytest.raises(InputError, match="one finite gain for each sample"):
            create_linear_scanner(time_gain=invalid_gain)


@pytest.mark.parametrize("kind", ["iq", "rf"])
def test_region_is_recovered_from_cropped_record(kind):
    acquisition = with_sequence(make_probe(24, kind), "random", 4)
    multistatic = acquisition.to_multistatic()
    scene = make_small_heart_scene()
    frame = add_noise(simulate(scene, acquisition), snr_db=20)
    grid = ImageGrid(np.linspace(-0.002, 0.002, 21), np.linspace(0.011, 0.015, 41))
    true_image = Beamformer(multistatic, grid)(simulate(scene, multistatic))
    full_scanner = Scanner(Plan(acquisition, device=DEVICE), image=grid, multistatic=True)
    region_scanner = Scanner(Plan(acquisition, device=DEVICE), image=grid, multistatic=False)

    expected = full_scanner.process(frame)
    actual = region_scanner.process(frame)
    assert region_scanner.plan.acquisition.n_samples < 0.5 * acquisition.n_samples
    assert (actual.mean, actual.variance) == (None, None)
    max_error_db = min(compute_error_db(expected.image, true_image) + 1.5, -13)
    assert compute_error_db(actual.image, true_image) < max_error_db
    assert (actual.uncertainty_db - expected.uncertainty_db).mean().abs() < 3

    with pytest.raises(InputError, match="nothing to return"):
        create_linear_scanner(image=False, multistatic=False)
    with pytest.raises(InputError, match="no echo of the image's pixels"):
        create_linear_scanner(image=ImageGrid([0, 0.001], [0.2, 0.21]), multistatic=False)
