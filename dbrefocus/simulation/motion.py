"""Scatterers that move during a transmit sequence."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.simulation.scenes import Array, Scene
from dbrefocus.simulation.simulator import simulate


def compute_compression_velocity_m_s(
    x_m: Array, z_m: Array, seed: int, peak_m_s: float = 0.1
) -> Array:
    """Return the velocity toward the probe at each (`x_m`, `z_m`).

    It is a plane sinusoid with amplitude `peak_m_s`, a 40 mm period and a random direction.
    """
    angle, phase = np.random.default_rng(seed).uniform(0, 2 * np.pi, 2)
    along_m = x_m * np.cos(angle) + z_m * np.sin(angle)
    return peak_m_s * np.sin(2 * np.pi * along_m / 0.04 + phase)


def simulate_moving_scene(
    scene: Scene, radial_velocity_m_s: Array, acquisition: Acquisition
) -> Tensor:
    """Return a frame in which the scatterers move toward the array's centre between transmits.

    `radial_velocity_m_s` is (scatterer,). `scene` gives the positions at the sequence's midpoint.
    """
    assert acquisition.transmit_times_s is not None
    offsets_m = acquisition.element_positions_m.mean(axis=0) - scene.positions_m
    velocities_m_s = offsets_m * (radial_velocity_m_s / np.linalg.norm(offsets_m, axis=1))[:, None]
    transmits = []
    for index, time_s in enumerate(acquisition.transmit_times_s):
        displaced = replace(scene, positions_m=scene.positions_m + velocities_m_s * time_s)
        transmits.append(simulate(displaced, acquisition.select([index])))
    return torch.cat(transmits)
