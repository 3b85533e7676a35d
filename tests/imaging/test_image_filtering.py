"""The beamformer's fast-time filtering: no circular wraparound, and the matched filter."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from dbrefocus import Beamformer, ImageGrid
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import compute_cyst_gcnr
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

SAMPLING_KINDS = "iq", "rf", "bandpass"
CYST_DEPTH_M = 0.026
CYST_RADIUS_M = 0.004
CYST_GRID = ImageGrid(np.linspace(-0.007, 0.007, 70), np.linspace(0.019, 0.033, 100))
WIDE_ANGLE_ACQUISITION = with_sequence(make_probe(32, "rf"), "plane", 3)
#: Three plane waves at small steering angles.
ACQUISITION = replace(WIDE_ANGLE_ACQUISITION, delays_s=WIDE_ANGLE_ACQUISITION.delays_s / 6)


@cache
def simulate_cyst(frequency_hz):
    """Return a noiseless frame of an anechoic cyst in speckle, for a pulse at `frequency_hz`."""
    rng = np.random.default_rng(0)
    positions_m = rng.uniform([-0.008, 0, 0.018], [0.008, 0, 0.034], (3000, 3))
    cyst_distance_m = np.hypot(positions_m[:, 0], positions_m[:, 2] - CYST_DEPTH_M)
    positions_m = positions_m[cyst_distance_m > CYST_RADIUS_M]
    scene = Scene(positions_m, rng.standard_normal(len(positions_m)))
    return simulate(scene, ACQUISITION, center_frequency_hz=frequency_hz)


def measure_gcnr(frame, **beamformer_options):
    """Return the cyst's generalised contrast-to-noise ratio in the image of `frame`."""
    image = Beamformer(ACQUISITION, CYST_GRID, **beamformer_options)(frame)
    return compute_cyst_gcnr(image, CYST_GRID, [(0, CYST_DEPTH_M, CYST_RADIUS_M)])


@pytest.mark.parametrize("kind", SAMPLING_KINDS)
@pytest.mark.parametrize(("element_count", "start_s"), [(12, 0), (12, 9e-6), (80, 0)])
def test_ring_down_does_not_wrap_to_bottom_of_image(kind, element_count, start_s):
    probe = make_probe(element_count, kind, start_times_s=np.full(element_count, start_s))
    periods = torch.arange(probe.n_samples) * (4e6 / probe.sampling_frequency_hz)
    carrier = 1 if probe.is_iq else (2 * np.pi * periods).cos()
    ring_down = torch.exp(-periods / 1.5) * carrier
    frame = (torch.eye(element_count)[:, None] * ring_down[:, None]).to(probe.dtype)
    envelope = Beamformer(probe, apodize=False, device=DEVICE)(frame).abs()
    bottom_third = envelope[len(envelope) * 2 // 3 :]
    assert bottom_third.max() < 1e-3 * envelope.max()


def test_matched_filter_raises_gcnr_in_white_noise():
    frame = add_noise(simulate_cyst(4e6), snr_db=-6, ramp_db=0)
    assert measure_gcnr(frame) > measure_gcnr(frame, matched_filter=False) + 0.15


@pytest.mark.parametrize("frequency_hz", [2e6, 3e6, 6.5e6])
def test_matched_filter_keeps_echoes_far_from_nominal_carrier(frequency_hz):
    frame = add_noise(simulate_cyst(frequency_hz), snr_db=0, ramp_db=0)
    assert measure_gcnr(frame) > measure_gcnr(frame, matched_filter=False) - 0.02


@pytest.mark.parametrize("kind", SAMPLING_KINDS)
def test_beamformer_is_linear_in_echoes_and_noise(kind):
    probe = make_probe(8, kind)
    beamformer = Beamformer(probe, device=DEVICE)
    echoes = simulate(make_small_wire_scene(), probe)
    noise = make_gaussian_noise(*probe.frame_shape, dtype=probe.dtype) * echoes.std()
    actual = beamformer(echoes + noise)
    assert compute_error_db(actual, beamformer(echoes) + beamformer(noise)) < -90
    assert compute_error_db(beamformer(1e25 * echoes) / 1e25, beamformer(echoes)) < -90


def test_batch_uses_matched_filter_of_first_frame():
    probe = make_probe(8, "rf")
    mean = simulate(make_small_wire_scene(), probe, center_frequency_hz=2e6)
    deviation = 0.01 * simulate(make_small_wire_scene(seed=3), probe)
    beamformer = Beamformer(probe)
    images = beamformer.beamform_batch(torch.stack([mean, deviation]))
    expected = beamformer(mean + deviation) - beamformer(mean)
    assert compute_error_db(images[1], expected) < -50
