"""`Source`, the common output of all format readers: samples, and scan values by zea's keys."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dbrefocus.engine.acquisition.description import MAX_ELEMENTS, MAX_TRANSMITS, Acquisition
from dbrefocus.errors import InputError

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Source:
    """One track of an open file, before validation and conversion by `Recording`."""

    format: str
    shape: tuple[int, int, int, int]  # (frame, transmit, sample, receiver)
    is_iq: bool
    dtype: np.dtype[Any]  # of one stored number
    #: Takes a frame index and ascending transmit indices. Returns (transmit, sample, receiver):
    #: real, complex, or with I and Q along a last axis.
    read_frame: Callable[[int, list[int]], NDArray[Any]]
    #: Arrays, or HDF5 datasets that have not been read.
    scan_values: Mapping[str, Any]
    axes_description: str  # of the samples, in the order in which this format stores them
    track: str | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    groups: Mapping[str, h5py.Group] = field(default_factory=dict)  # that a result inherits
    first_transmit_s: float = 0.0  # relative to the file's first transmit, on any track
    #: The variables that no key reads, by dotted path, as `variables.Variable` describes them.
    unread_variables: Mapping[str, NDArray[Any] | None] = field(default_factory=dict)
    default_keys: frozenset[str] = frozenset()  # keys of `scan_values` that hold defaults

    def read_array(self, key: str) -> Array:
        """Return scan value `key` as float64. Raise `InputError` if it is missing or invalid."""
        stored = self.scan_values.get(key)
        if getattr(stored, "shape", None) is None:
            raise InputError(f"{key} is missing")
        assert stored is not None
        if stored.dtype.kind not in "biuf":
            raise InputError(f"{key} must hold real numbers, not {stored.dtype}")
        check_metadata_size(key, stored.shape)
        return np.asarray(stored[()], dtype=np.float64)

    def read_scalar(self, key: str, default: float | None = None) -> float:
        """Return scan value `key`, which must be one number, or `default` if it is missing."""
        if default is not None and key not in self.scan_values:
            return default
        values = self.read_array(key)
        if values.size != 1:
            raise InputError(f"{key} must be one number, but has shape {values.shape}")
        return values.item()

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of everything that a result depends on or inherits, except samples."""
        digest = hashlib.sha256(repr((self.shape, sorted(self.attributes.items()))).encode())

        def update_digest(name: str, stored: Any) -> None:
            if getattr(stored, "shape", None) is not None and name != "variance":
                values = np.asarray(stored[()])
                digest.update(name.encode())
                digest.update(
                    repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
                )

        for name in sorted(self.scan_values):
            update_digest(name, self.scan_values[name])
        for group in self.groups.values():
            group.visititems(update_digest)
        return digest.hexdigest()


def build_scan_values(
    acquisition: Acquisition, center_frequency_hz: float, frame_period_s: float | None
) -> dict[str, Array]:
    """Return the `Source.scan_values` that describe `acquisition`.

    `time_to_next_transmit` is included only if there is a `frame_period_s`.
    """
    values: dict[str, Any] = {
        "probe_geometry": acquisition.element_positions_m,
        "element_width": acquisition.effective_width_m,
        "t0_delays": acquisition.delays_s,
        "tx_apodizations": acquisition.apodization,
        "initial_times": acquisition.start_times_s,
        "sampling_frequency": acquisition.sampling_frequency_hz,
        "center_frequency": center_frequency_hz,
        "demodulation_frequency": acquisition.demodulation_frequency_hz,
        "sound_speed": acquisition.sound_speed_m_s,
        "t_peak": acquisition.pulse_delay_s,
    }
    if frame_period_s:
        times_s = acquisition.transmit_times_s
        if times_s is None:
            times_s = np.arange(acquisition.n_transmits) * frame_period_s / acquisition.n_transmits
        values["time_to_next_transmit"] = np.diff(times_s, append=times_s[0] + frame_period_s)
    return {key: np.array(value, float) for key, value in values.items()}


def get_matlab_shape(dataset: h5py.Dataset) -> tuple[int, int, int, int]:
    """Return (frame, transmit, sample, receiver) for a dataset that MATLAB wrote.

    MATLAB reverses the axes in HDF5, and drops its trailing singleton axes.
    """
    n_frames, n_transmits, n_receivers, n_samples = (1, 1, *dataset.shape)[-4:]
    return n_frames, n_transmits, n_samples, n_receivers


def read_matlab_frame(
    dataset: h5py.Dataset, frame_index: int, transmit_indices: list[int]
) -> NDArray[Any]:
    """Return (transmit, sample, receiver) from a dataset as `get_matlab_shape` describes."""
    samples: NDArray[Any] = dataset[(frame_index, transmit_indices)[4 - dataset.ndim :]]
    return samples.reshape(-1, *dataset.shape[-2:]).mT


def check_metadata_size(key: str, shape: Sequence[int]) -> None:
    """Raise `InputError` if `shape` is too large for a scan value. Call this before loading it."""
    if math.prod(shape) > 4 * MAX_TRANSMITS * MAX_ELEMENTS:
        raise InputError(f"{key} has shape {tuple(shape)}, far beyond any real scan's")


class TrackRequiredError(InputError):
    """The file has several tracks, listed in `labels`, and none was selected."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(
            f"it holds {len(labels)} tracks: pass --track with one of {_format_labels(labels)}"
        )
        self.labels = labels


def select_track_index(labels: Sequence[str], requested_label: str | None) -> int:
    """Return the index of `requested_label`, which may be None if there is only one track."""
    if requested_label is None and len(labels) > 1:
        raise TrackRequiredError(labels)
    if requested_label is not None and requested_label not in labels:
        raise InputError(f"it has no track '{requested_label}', only {_format_labels(labels)}")
    return 0 if requested_label is None else labels.index(requested_label)


def _format_labels(labels: Sequence[str]) -> str:
    return ", ".join(map(repr, labels))
