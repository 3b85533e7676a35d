"""One simulated scene of an evaluation: its ground truth, and its frames for any transmits."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.interpolate import RegularGridInterpolator
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.sequences import interleaved, with_sequence
from dbrefocus.evaluation.protocol import MEDIA
from dbrefocus.kernels import select_kernels
from dbrefocus.simulation import scenes
from dbrefocus.simulation.body import make_abdominal_array, make_body_phantom
from dbrefocus.simulation.fullwave import simulate_fullwave
from dbrefocus.simulation.motion import compute_compression_velocity_m_s, simulate_moving_scene
from dbrefocus.simulation.simulator import simulate

#: The splits' seeds are disjoint from each other, and from all seeds used in tuning or training.
_FIRST_SEEDS = {"tuning": 400_000, "test": 500_000}
_TRANSMIT_INTERVAL_S = 2e-4
_PEAK_SPEED_M_S = 0.1
#: A full-wave simulation of this size takes minutes for each scene.
_MAX_FULLWAVE_ELEMENTS = 64
_MAX_FULLWAVE_SAMPLES = 200


class Subject:
    """A simulated heart of point scatterers, or a full-wave tissue phantom.

    Frames of point scatterers are simulated directly, never through the encoding that the methods
    invert. Full-wave frames are encoded from the ground truth, as the wave equation is linear.

    Args:
        probe: The multistatic acquisition. A tissue medium replaces it with an abdominal array.
        split: "tuning" or "test".
        frame_index: The index of the scene in `split`, which determines its seed.
        medium: A value from `MEDIA`, or empty for a static heart.
    """

    def __init__(self, probe: Acquisition, split: str, frame_index: int, medium: str = "") -> None:
        self.seed = _FIRST_SEEDS[split] + frame_index
        self._medium = medium
        self._scene = scenes.heart(self.seed, *scenes.extent(probe))
        if medium in MEDIA["tissue"]:
            n_elements = min(probe.n_elements, _MAX_FULLWAVE_ELEMENTS)
            n_samples = min(probe.n_samples, _MAX_FULLWAVE_SAMPLES)
            probe = make_abdominal_array(n_elements, n_samples)
        self.probe = probe
        self._sequence_cache: dict[str, tuple[Acquisition, Tensor]] = {}  # the latest family only

    @cached_property
    def truth(self) -> Tensor:
        """The noiseless multistatic data, as (transmit element, sample, receiver)."""
        if self._medium not in MEDIA["tissue"]:
            return simulate(self._scene, self.probe)
        tissue = make_body_phantom(self.seed, self.probe, has_wall="wall" in self._medium)
        return simulate_fullwave(
            tissue, self.probe, has_reverberation="reverberant" in self._medium
        )

    def simulate_frame(self, family: str, n_transmits: int) -> tuple[Acquisition, Tensor]:
        """Return the acquisition and noiseless frame of `n_transmits` evenly spaced transmits."""
        if not self._medium:
            full_acquisition, full_frame = self.simulate_full_sequence(family)
            indices = interleaved(n_transmits, full_acquisition.n_transmits)
            return full_acquisition.select(indices), full_frame[indices]
        acquisition = with_sequence(self.probe, family, n_transmits, self.seed)
        if self._medium in MEDIA["tissue"]:
            return acquisition, Encoding(acquisition, select_kernels("cpu")).forward(self.truth)
        acquisition = replace(acquisition, time_to_next_transmit_s=_TRANSMIT_INTERVAL_S)
        x_m, _, z_m = self._scene.positions_m.T
        velocity_m_s = compute_compression_velocity_m_s(x_m, z_m, self.seed, _PEAK_SPEED_M_S)
        return acquisition, simulate_moving_scene(self._scene, velocity_m_s, acquisition)

    def compute_velocity_error(self, estimated_velocity_m_s: Tensor, grid: ImageGrid) -> float:
        """Return the RMS error of a (row, column) velocity map on `grid`, over the peak speed.

        Each scatterer inside `grid` is weighted by its echo power, including geometric spreading.
        """
        x_m, _, z_m = self._scene.positions_m.T
        interpolate = RegularGridInterpolator(
            (grid.z_m, grid.x_m), estimated_velocity_m_s.cpu().numpy(), bounds_error=False
        )
        true_velocity_m_s = compute_compression_velocity_m_s(x_m, z_m, self.seed, _PEAK_SPEED_M_S)
        errors_m_s = interpolate((z_m, x_m)) - true_velocity_m_s  # NaN outside the grid
        weights = self._scene.amplitudes**2 / np.hypot(x_m, z_m) ** 4 * np.isfinite(errors_m_s)
        rms_error_m_s = np.sqrt(np.nansum(weights * errors_m_s**2) / weights.sum())
        return float(rms_error_m_s) / _PEAK_SPEED_M_S

    def simulate_full_sequence(self, family: str) -> tuple[Acquisition, Tensor]:
        """Return the acquisition and noiseless frame of as many transmits as there are elements."""
        if family not in self._sequence_cache:
            acquisition = with_sequence(self.probe, family, self.probe.n_elements, self.seed)
            self._sequence_cache = {family: (acquisition, simulate(self._scene, acquisition))}
        return self._sequence_cache[family]
