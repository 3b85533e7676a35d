"""Probes, scenes, noise, error metrics and skip conditions that the tests have in common."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from dbrefocus.engine.sequences import phased_array
from dbrefocus.simulation import scenes

REPOSITORY_ROOT = Path(__file__).parents[1]
SAMPLE_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared" / "data"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


def get_sample_path(name):
    """Return the path of a sample recording, or skip the test if the recordings are absent."""
    if not SAMPLE_DATA_DIRECTORY.is_dir():
        pytest.skip(f"needs the sample recordings in {SAMPLE_DATA_DIRECTORY}")
    return SAMPLE_DATA_DIRECTORY / name


def compute_error_db(estimate, truth):
    """Return the NMSE of `estimate` in dB, computed in complex128 with no gain compensation."""
    estimate = torch.as_tensor(estimate).cpu().cdouble()
    truth = torch.as_tensor(truth).cpu().cdouble()
    assert estimate.shape == truth.shape
    return float(20 * torch.log10((estimate - truth).norm() / truth.norm()))


def make_gaussian_noise(*shape, seed=0, dtype=torch.complex64):
    """Return seeded white Gaussian noise of unit variance."""
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def make_probe(n_elements=32, kind="iq", **overrides):
    """Return the multistatic acquisition of a small phased array that records to 37 mm.

    Args:
        kind: "iq", "rf", or "bandpass" for bandpass-sampled RF.
        overrides: `Acquisition` fields to replace.
    """
    sampling_fields = {
        "iq": {},
        "rf": {"is_iq": False, "sampling_frequency_hz": 16e6, "n_samples": 769},
        "bandpass": {"is_iq": False, "sampling_frequency_hz": 16e6 / 3, "n_samples": 256},
    }[kind]
    return replace(phased_array(n_elements, 200), **sampling_fields | overrides)


def make_convex_probe(n_elements, radius_m=0.04, **overrides):
    """Return `make_probe` with its elements on an arc of `radius_m`, at a pitch of 0.25 mm."""
    angles = (np.arange(n_elements) - (n_elements - 1) / 2) * 0.25e-3 / radius_m
    positions_m = radius_m * np.stack([np.sin(angles), 0 * angles, np.cos(angles) - 1], axis=1)
    return make_probe(n_elements, element_positions_m=positions_m, **overrides)


def make_small_heart_scene(seed=201):
    """Return a cardiac speckle scene that fits the record of `make_probe`."""
    return scenes.heart(seed, depth_m=0.036, n_scatterers=8000)


def make_wire_scene(seed, depth_m, n_scatterers=16):
    """Return isolated point targets of similar echo amplitude."""
    rng = np.random.default_rng(seed)
    positions_m = scenes.make_speckle_scene(np.hypot, rng, 0.9 * depth_m, n_scatterers).positions_m
    relative_ranges = np.linalg.norm(positions_m, axis=1) / depth_m
    return scenes.Scene(positions_m, rng.uniform(0.5, 1.0, n_scatterers) * relative_ranges**2)


def make_small_wire_scene(seed=202):
    """Return six point targets whose echoes do not reach either end of the record."""
    scene = make_wire_scene(seed, depth_m=0.02, n_scatterers=6)
    return replace(scene, positions_m=scene.positions_m + np.array([0, 0, 0.008]))


def make_spikes(frame, spike_count=40, seed=0):
    """Return zeros like `frame`, with `spike_count` random samples at 30 times its peak in RMS."""
    generator = torch.Generator().manual_seed(seed)
    indices = torch.randperm(frame.numel(), generator=generator)[:spike_count]
    noise = make_gaussian_noise(spike_count, seed=seed, dtype=frame.dtype)
    spikes = torch.zeros_like(frame)
    spikes.view(-1)[indices] = 30 * frame.abs().max() * noise
    return spikes
