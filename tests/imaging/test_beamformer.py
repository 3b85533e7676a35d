"""The beamformer's geometry: sampling, pulse delay, default grid and transmit weights."""

import numpy as np
import pytest
import torch

from dbrefocus.engine.acquisition.geometry import compute_ray_geometry
from dbrefocus.engine.operators.ray.pressure_field import compute_transmit_weights
from dbrefocus.imaging.beamformer import Beamformer, ImageGrid
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

POINT_SCENE = Scene(np.array([[-0.006, 0, 0.021]]), np.ones(1))


def test_all_sampling_kinds_give_same_image_with_peak_at_point():
    grid = ImageGrid.from_acquisition(make_probe())
    images = []
    for kind, start_s in [("iq", 0), ("rf", 0), ("bandpass", 0), ("iq", 11.1e-6), ("rf", -2.03e-6)]:
        probe = make_probe(kind=kind, start_times_s=np.full(32, start_s))
        frame = simulate(POINT_SCENE, probe, pulse_cycles=8)
        images.append(Beamformer(probe, grid, device=DEVICE)(frame))
    row, column = torch.unravel_index(images[0].abs().argmax().cpu(), images[0].shape)
    assert [grid.x_m[column], grid.z_m[row]] == pytest.approx([-0.006, 0.021], abs=1.5e-4)
    assert max(compute_error_db(image, images[0]) for image in images[1:]) < -35


def test_pulse_delay_is_compensated():
    probe = make_probe()
    expected = Beamformer(probe)(simulate(POINT_SCENE, probe))
    # A record that starts 1.3 µs earlier has the same echoes 1.3 µs later.
    delayed_frame = simulate(POINT_SCENE, make_probe(start_times_s=np.full(32, -1.3e-6)))
    beamformer = Beamformer(make_probe(pulse_delay_s=1.3e-6), ImageGrid.from_acquisition(probe))
    assert compute_error_db(beamformer(delayed_frame), expected) < -30


def test_default_grid_of_wide_array_spans_its_aperture():
    grid = ImageGrid.from_acquisition(make_probe(128))
    assert grid.inside.all()
    assert float(grid.x_m.max()) == pytest.approx(0.0159, abs=2e-4)


@pytest.mark.parametrize("kind", ["iq", "bandpass"])
def test_pressure_weights_apply_to_transmit_element_only(kind):
    probe = make_probe(9, kind)
    # Random gains per pair break reciprocity, so weights on the receive element would differ.
    pair_gains = make_gaussian_noise(9, 1, 9, dtype=torch.float32)
    frame = simulate(make_small_wire_scene(), probe) * pair_gains
    full_grid = ImageGrid.from_acquisition(probe)
    grid = ImageGrid(full_grid.x_m[::6], full_grid.z_m[::3], full_grid.inside[::3, ::6])
    z_m, x_m = torch.meshgrid(grid.z_m, grid.x_m, indexing="ij")
    pixels_m = torch.stack([x_m, 0 * x_m, z_m], dim=-1)[grid.inside]
    distance_m, obliquity_cosine = compute_ray_geometry(probe, pixels_m)
    weights = compute_transmit_weights(probe, distance_m, obliquity_cosine)

    unweighted_beamformer = Beamformer(probe, grid, apodize=False)
    expected = sum(
        element_weights * unweighted_beamformer(frame * transmit_mask[:, None, None])[grid.inside]
        for element_weights, transmit_mask in zip(weights, torch.eye(9), strict=True)
    )
    actual = Beamformer(probe, grid, pressure_field=True)(frame)[grid.inside]
    assert compute_error_db(actual, expected) < -80
    assert (weights == 0).float().mean() == pytest.approx(0.1, abs=0.01)
    assert weights.sum(dim=0).median() == pytest.approx(1)
