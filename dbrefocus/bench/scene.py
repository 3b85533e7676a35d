"""The sources of benchmark frames: a simulation for a preset probe, or a user's recording."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.sequences import (
    interleaved,
    make_convex_array,
    make_linear_array,
    phased_array,
    with_sequence,
)
from dbrefocus.errors import InputError
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import heart, make_lesion_phantom
from dbrefocus.simulation.simulator import simulate

_SEED = 111  # used for neither tuning nor training
PRESETS: dict[str, Callable[[], Acquisition]] = {
    "paper": phased_array,
    "phased64": partial(phased_array, 64),
    "linear128": make_linear_array,
    "convex128": make_convex_array,
}
#: The family name of the transmits stored in a recording.
RECORDED_FAMILY = "recorded"


class Scene(Protocol):
    """A source of frames for any supported transmit sequence."""

    name: str
    probe: Acquisition  # multistatic
    frame_period_s: float  # zero if unknown

    @property
    def truth(self) -> Tensor | None:
        """The noiseless multistatic data, or None for a recording."""

    def build_sequence(self, family: str, n_transmits: int) -> Acquisition:
        """Return the acquisition with these transmits, or raise `InputError` if there is none."""

    def get_frame(self, family: str, n_transmits: int) -> tuple[Acquisition, Tensor]:
        """Return that acquisition and its frame, (transmit, sample, receiver)."""


class SimulatedScene:
    """A `Scene` at 10 dB SNR: a heart, or a lesion phantom for 128 elements or more.

    Args:
        n_samples: The record length. One shorter than the preset's is taken from its middle.
        preset: The probe, as a key of `PRESETS`.
    """

    frame_period_s = 0.0

    def __init__(self, n_samples: int | None = None, preset: str = "paper") -> None:
        if preset not in PRESETS:
            raise InputError(f"unknown preset '{preset}': use one of {', '.join(PRESETS)}")
        self.name = preset
        preset_probe = PRESETS[preset]()
        n_samples = n_samples or preset_probe.n_samples
        first_sample = max(preset_probe.n_samples - n_samples, 0) // 2
        start_s = first_sample / preset_probe.sampling_frequency_hz
        start_times_s = np.full(preset_probe.n_elements, start_s)
        self.probe = replace(preset_probe, n_samples=n_samples, start_times_s=start_times_s)
        if preset_probe.n_elements < 128:
            self._scene = heart(_SEED, depth_m=0.1 * max(n_samples / 512, 1))
        else:
            phantom_probe = replace(preset_probe, n_samples=max(n_samples, preset_probe.n_samples))
            self._scene = make_lesion_phantom(_SEED, phantom_probe)
        self._frame_cache: dict[tuple[str, int], tuple[Acquisition, Tensor]] = {}

    @cached_property
    def truth(self) -> Tensor:
        return simulate(self._scene, self.probe)

    def build_sequence(self, family: str, n_transmits: int) -> Acquisition:
        return with_sequence(self.probe, family, n_transmits, _SEED)

    def get_frame(self, family: str, n_transmits: int) -> tuple[Acquisition, Tensor]:
        key = family, n_transmits
        if key not in self._frame_cache:
            acquisition = self.build_sequence(family, n_transmits)
            frame = add_noise(simulate(self._scene, acquisition), seed=_SEED)
            self._frame_cache[key] = acquisition, frame
        return self._frame_cache[key]


class RecordedScene:
    """A `Scene` of the first nonzero frame in `track` of the recording at `path`.

    A shorter sequence is an evenly spaced subset of the recorded transmits.
    """

    truth = None

    def __init__(self, path: Path, track: str | None) -> None:
        with open_recording(path, track=track) as recording:
            frame_index = recording.find_first_nonzero_frame()
            if frame_index is None:
                raise InputError(f"{path} has no frame with echoes to time")
            self.acquisition = recording.acquisition
            self._frame = recording.frame(frame_index)
            self.frame_period_s = recording.frame_period_s
        self.name = path.name
        self.probe = self.acquisition.to_multistatic()

    def build_sequence(self, family: str, n_transmits: int) -> Acquisition:
        recorded_count = self.acquisition.n_transmits
        if family != RECORDED_FAMILY or not 1 <= n_transmits <= recorded_count:
            raise InputError(
                f"--transmits takes counts from 1 to {recorded_count} for this file, and no "
                f"family; got count {n_transmits} and family '{family}'"
            )
        return self.acquisition.select(interleaved(n_transmits, recorded_count))

    def get_frame(self, family: str, n_transmits: int) -> tuple[Acquisition, Tensor]:
        acquisition = self.build_sequence(family, n_transmits)
        return acquisition, self._frame[interleaved(n_transmits, len(self._frame))]
