"""MATLAB, NumPy, flat zea and UFF files in their native layouts, against the plain zea format."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
from scipy.io import savemat

from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.simulator import simulate
from tests.files import build_scan_parameters, read_frame, write_zea
from tests.support import compute_error_db, make_probe, make_small_wire_scene

uff = pytest.importorskip("pyuff_ustb")

UFF_INITIAL_TIME_S = 2.07e-6


def make_diverging_acquisition(kind, n_transmits=5):
    """Return diverging waves from 9 elements, with a nonzero start time."""
    acquisition = with_sequence(make_probe(9, kind), "diverging", n_transmits)
    return replace(acquisition, start_times_s=np.full(n_transmits, 3.1e-6))


def build_acquisition_variables(acquisition):
    """Return the variables that describe `acquisition` in a .mat or .npz file."""
    return build_scan_parameters(acquisition) | {"probe_geometry": acquisition.element_positions_m}


def convert_to_matlab_axes(frames):
    """Return (frame, transmit, sample, element) data as (sample, element, transmit, frame)."""
    samples = frames.transpose(2, 3, 1, 0)
    while samples.shape[-1] == 1:  # MATLAB drops trailing singleton axes
        samples = samples[..., 0]
    return samples


def save_mat(path, frames, values):
    """Write a compressed MATLAB 7 file that also holds an unrelated struct."""
    variables = values | {"raw_data": convert_to_matlab_axes(frames), "Trans": {"name": "L11"}}
    savemat(path, variables, do_compression=True)


def save_mat_73(path, frames, values):
    """Write a MATLAB 7.3 (HDF5) file."""
    variables = values | {"raw_data": convert_to_matlab_axes(frames)}
    with h5py.File(path, "w", userblock_size=512) as file:
        for key, value in variables.items():
            array = np.ascontiguousarray(np.atleast_2d(value).T)
            if np.iscomplexobj(array):
                array = array.view([("real", "f4"), ("imag", "f4")])
            file[key] = array
    with path.open("r+b") as stream:
        stream.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_npz(path, frames, values):
    """Write a compressed NumPy archive that also holds an unrelated pickled object."""
    np.savez_compressed(path, raw_data=frames.squeeze(), notes=np.array([{}]), **values)


def save_flat_zea(path, frames, values):
    """Write zea's layout without tracks. Transmits select the waveform that peaks at time 0."""
    with h5py.File(path, "w") as file:
        file.attrs["probe"] = "generic"
        iq_pairs = np.stack([frames.real, frames.imag], -1)
        file["data/raw_data"] = iq_pairs if np.iscomplexobj(frames) else frames[..., None]
        for key in values.keys() - {"demodulation_frequency"}:
            file[f"scan/{key}"] = values[key]
        file["scan/tx_waveform_indices"] = np.ones(frames.shape[1], int)
        for index, peak_sample in enumerate((90, 0)):
            impulse = np.arange(200 + index) == peak_sample
            file[f"scan/waveforms_two_way/waveform_{index:03d}"] = impulse


#: Each writer takes a path, frames as (frame, transmit, sample, element), and the other variables.
WRITERS_BY_FILE_NAME = {
    "in.mat": save_mat,
    "73.mat": save_mat_73,
    "in.npz": save_npz,
    "flat.hdf5": save_flat_zea,
}


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
@pytest.mark.parametrize(
    ("kind", "n_transmits", "n_frames"), [("rf", 5, 3), ("iq", 5, 1), ("iq", 1, 1)]
)
def test_array_file_matches_zea_file(run_cli, tmp_path, file_name, kind, n_transmits, n_frames):
    acquisition = make_diverging_acquisition(kind, n_transmits)
    frame = simulate(make_small_wire_scene(), acquisition)
    frames = [frame * (index + 1) for index in range(n_frames)]
    path = tmp_path / file_name
    variables = build_acquisition_variables(acquisition)
    WRITERS_BY_FILE_NAME[file_name](path, torch.stack(frames).numpy(), variables)
    with open_recording(path) as recording:
        assert recording.acquisition.is_equal_to(acquisition)
        assert torch.equal(recording.frame(n_frames - 1), frames[-1])
    zea_path = write_zea(tmp_path / "plain.hdf5", acquisition, frames)
    actual_path = tmp_path / f"{path.name}.out"
    expected_path = tmp_path / f"{zea_path.name}.out"
    assert run_cli("recover", path, "-o", actual_path, "--method", "tsvd") == 0
    assert run_cli("recover", zea_path, "-o", expected_path, "--method", "tsvd") == 0
    actual = read_frame(actual_path, n_frames - 1)
    assert compute_error_db(actual, read_frame(expected_path, n_frames - 1)) < -80
    with open_recording(actual_path) as result:
        assert result.acquisition.pulse_delay_s == 0


@pytest.mark.parametrize("file_name", ["in.mat", "73.mat"])
def test_minimal_mat_file_opens_with_one_based_indices(tmp_path, file_name):
    acquisition = with_sequence(make_probe(9, "rf"), "plane", 3)
    frame = simulate(make_small_wire_scene(), acquisition)
    counts = (frame * 3e4 / frame.abs().max()).short()
    variables = {
        "probe_geometry": acquisition.element_positions_m,
        "t0_delays": np.where(np.arange(9) == 4, np.nan, acquisition.delays_s),
        "sampling_frequency": acquisition.sampling_frequency_hz,
        "rx_aperture_indices": np.tile([9, 1, 2], (3, 1)),
    }
    path = tmp_path / file_name
    WRITERS_BY_FILE_NAME[file_name](path, counts[None, ..., [8, 0, 1]].numpy(), variables)
    with open_recording(path) as recording:
        actual = recording.acquisition
        assert torch.equal(recording.frame(0), counts * torch.from_numpy(actual.listening)[:, None])
    assert actual.listening[0].nonzero()[0].tolist() == [0, 1, 8]
    assert actual.apodization[0].tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 1]
    assert actual.demodulation_frequency_hz == pytest.approx(4e6, rel=0.12)


def make_uff_wave(wave_kind, transmit_index, positions_m):
    """Return a `uff.Wave`, its element delays in seconds on USTB's clock, and its apodization."""
    n_elements = len(positions_m)
    if wave_kind == "plane":
        source = uff.Point(distance=np.inf, azimuth=0.1 * transmit_index - 0.4, elevation=0.0)
        paths_m = positions_m[:, 0] * np.sin(source.azimuth)
        weights = np.ones(n_elements)
    else:
        z_m = {"focused": 0.015, "diverging": -0.008, "single": 0.0}[wave_kind]
        source = uff.Point(distance=0.0, azimuth=0.0, elevation=0.0)
        source.xyz = positions_m[transmit_index] + [0, 0, z_m]
        distances_m = np.hypot(positions_m[:, 0] - positions_m[transmit_index, 0], z_m)
        paths_m = (source.distance - distances_m) * (-1 if wave_kind == "diverging" else 1)
        if wave_kind == "single":
            weights = np.eye(n_elements)[transmit_index]
        else:
            weights = np.linspace(0.5, 1, n_elements)
    has_explicit_weights = wave_kind in ("focused", "diverging")
    apodization_fields = {"apodization_vector": weights} if has_explicit_weights else {}
    wave = uff.Wave(
        wavefront=uff.Wavefront.plane if wave_kind == "plane" else uff.Wavefront.spherical,
        source=source,
        apodization=uff.Apodization(**apodization_fields),
        delay=paths_m[weights > 0].min() / 1540,
    )
    return wave, paths_m / 1540, weights


def write_uff(path, wave_kind, sampling, n_transmits=9, name="channel_data"):
    """Write simulated channel data as the UFF object `name`, and return the true acquisition.

    Args:
        wave_kind: "plane", "focused", "diverging" or "single" (one element per transmit).
        sampling: The `kind` of `make_probe`.
    """
    probe = make_probe(9, sampling)
    transmits = [
        make_uff_wave(wave_kind, index, probe.element_positions_m) for index in range(n_transmits)
    ]
    waves, delays_s, weights = zip(*transmits, strict=True)
    start_times_s = [UFF_INITIAL_TIME_S + wave.delay for wave in waves]
    acquisition = replace(
        probe, delays_s=delays_s, apodization=weights, start_times_s=start_times_s
    )
    samples = simulate(make_small_wire_scene(), acquisition).numpy().transpose(1, 2, 0)
    carrier_hz = 4e6 * probe.is_iq
    phasor = np.exp(-2j * np.pi * carrier_hz * UFF_INITIAL_TIME_S) if carrier_hz else 1
    geometry = np.c_[probe.element_positions_m, np.zeros((9, 2)), np.full((9, 2), 0.225e-3)].T
    channel_data = uff.ChannelData(
        sampling_frequency=probe.sampling_frequency_hz,
        initial_time=UFF_INITIAL_TIME_S,
        sound_speed=1540.0,
        modulation_frequency=carrier_hz,
        sequence=list(waves) if n_transmits > 1 else waves[0],
        probe=uff.Probe(geometry=geometry),
        data=(samples * phasor).squeeze(),
    )
    channel_data.write(str(path), name, ignore_missing_compulsory_fields=True)
    return acquisition


@pytest.mark.parametrize(
    ("wave_kind", "sampling", "n_transmits"),
    [
        ("plane", "iq", 9),
        ("focused", "rf", 9),
        ("diverging", "iq", 4),
        ("single", "rf", 9),
        ("plane", "rf", 1),
    ],
)
def test_uff_frame_and_acquisition_match_simulation(tmp_path, wave_kind, sampling, n_transmits):
    expected = write_uff(tmp_path / "in.uff", wave_kind, sampling, n_transmits)
    with open_recording(tmp_path / "in.uff") as recording:
        actual = recording.acquisition
        frame = recording.frame(0)
    actual_with_true_carrier = replace(actual, demodulation_frequency_hz=4e6)
    assert actual.demodulation_frequency_hz == pytest.approx(4e6, rel=0.12)
    assert compute_error_db(frame, simulate(make_small_wire_scene(), expected)) < -100
    assert (
        compute_error_db(frame, simulate(make_small_wire_scene(), actual_with_true_carrier)) < -60
    )


def test_multiple_uff_objects_are_tracks(run_cli, tmp_path):
    for name, n_transmits in (("a", 2), ("b", 3)):
        write_uff(tmp_path / "in.uff", "plane", "rf", n_transmits, name)
    assert "'a', 'b'" in run_cli("image", tmp_path / "in.uff", "-o", tmp_path / "x.png")
    with open_recording(tmp_path / "in.uff", track="b") as recording:
        assert recording.acquisition.n_transmits == 3
