"""Helpers that write and read files in zea's HDF5 layout.

They are separate from `tests.support` so that the other tests run without HDF5.
"""

import h5py
import numpy as np
import pytest
import torch

RAW_DATA_KEY = "tracks/track_0/data/raw_data"
SCAN_GROUP = "tracks/track_0/scan"


def build_scan_parameters(acquisition):
    """Return the datasets of zea's scan group for `acquisition`, by name."""
    n_transmits = acquisition.n_transmits
    return {
        "sampling_frequency": acquisition.sampling_frequency_hz,
        "center_frequency": acquisition.demodulation_frequency_hz,
        "demodulation_frequency": acquisition.demodulation_frequency_hz,
        "sound_speed": acquisition.sound_speed_m_s,
        "t0_delays": acquisition.delays_s,
        "tx_apodizations": acquisition.apodization,
        "initial_times": acquisition.start_times_s,
        "transmit_origins": np.zeros((n_transmits, 3)),
        "polar_angles": np.zeros(n_transmits),
        "focus_distances": np.zeros(n_transmits),
    }


def write_zea(path, acquisition, frames, probe=None, **scan):
    """Write a zea file with plain h5py and return `path`.

    Args:
        frames: Tensors of shape (transmit, sample, element), real for RF and complex for IQ.
        probe: Datasets to add to, or replace in, the probe group.
        scan: Datasets to add to, or replace in, the scan group.
    """
    hdf5plugin = pytest.importorskip("hdf5plugin")
    frames = torch.stack(list(frames))
    raw_data = torch.view_as_real(frames) if frames.is_complex() else frames[..., None]
    probe_values = {"probe_geometry": acquisition.element_positions_m} | (probe or {})
    scan_values = build_scan_parameters(acquisition) | scan
    with h5py.File(path, "w") as file:
        file.attrs["zea_version"] = "0.1.8"
        for key, value in probe_values.items():
            file[f"probe/{key}"] = np.float32(value)
        file.create_dataset(RAW_DATA_KEY, data=raw_data.numpy(), compression=hdf5plugin.Blosc())
        for key, value in scan_values.items():
            file[f"{SCAN_GROUP}/{key}"] = np.asarray(value, dtype=np.float32)
    return path


def read_frame(path, index=0):
    """Return frame `index` of a zea file as (transmit, sample, element), complex for IQ."""
    with h5py.File(path) as file:
        raw_data = torch.from_numpy(file[RAW_DATA_KEY][index]).float()
    return torch.view_as_complex(raw_data) if raw_data.shape[-1] == 2 else raw_data[..., 0]


def read_result_dataset(path, name):
    """Return the dataset `name` from the dbrefocus group of a result file."""
    with h5py.File(path) as file:
        return file[f"custom/dbrefocus/{name}"][()]
