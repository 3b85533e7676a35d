"""Variables in .npz and .mat files: the API's names, unread variables, shapes and units."""

import gc
import sys
from dataclasses import asdict, replace

import h5py
import numpy as np
import pytest
import torch
from scipy.io import savemat

from dbrefocus import InputError
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.simulator import simulate
from tests.files import write_zea
from tests.io.test_formats import (
    WRITERS_BY_FILE_NAME,
    build_acquisition_variables,
    save_mat_73,
    write_uff,
)
from tests.support import compute_error_db, make_probe, make_small_wire_scene

ARRAY_FILE_NAMES = "in.npz", "in.mat", "73.mat"
ACQUISITION = replace(with_sequence(make_probe(9), "random", 5), start_times_s=np.full(5, 3.1e-6))
FRAMES = simulate(make_small_wire_scene(), ACQUISITION)[None].numpy()
TIMES_S = np.arange(ACQUISITION.n_samples) / ACQUISITION.sampling_frequency_hz
RECEIVE_MASK = np.arange(45).reshape(5, 9) % 4 != 0
RECEIVE_MASK[:, 2] = False
#: The variables of a file that leaves every optional key to its default.
MINIMAL_VARIABLES = {
    key: build_acquisition_variables(ACQUISITION)[key]
    for key in ("probe_geometry", "t0_delays", "sampling_frequency", "demodulation_frequency")
}


def read_acquisition(path):
    with open_recording(path) as recording:
        return recording.acquisition


def save_file(path, values, frames=FRAMES):
    """Write `frames` and `values` in the format that `path.name` selects; return `path`."""
    WRITERS_BY_FILE_NAME[path.name](path, frames, values)
    return path


@pytest.mark.parametrize("file_name", ARRAY_FILE_NAMES)
def test_every_acquisition_field_is_read_under_its_api_name(tmp_path, file_name):
    expected = replace(
        ACQUISITION,
        sound_speed_m_s=1480.0,
        element_width_m=2e-4,
        pulse_delay_s=7e-7,
        listening=RECEIVE_MASK,
        time_to_next_transmit_s=[1e-4, 1e-4, 3e-4, 1e-4, 0],
    )
    lens = {"lens_thickness": 1e-3, "lens_sound_speed": 1000.0}  # included in pulse_delay_s
    path = save_file(tmp_path / file_name, asdict(expected) | lens | {"frame_period_s": 0.02})
    with open_recording(path) as recording:
        actual = recording.acquisition
        assert torch.equal(recording.frame(0), torch.from_numpy(FRAMES[0]))
        assert recording.frame_period_s == pytest.approx(0.02)
    assert actual.transmit_times_s == pytest.approx(expected.transmit_times_s)
    actual = replace(actual, time_to_next_transmit_s=expected.time_to_next_transmit_s)
    assert actual.is_equal_to(expected)
    with open_recording(path, [3, 1]) as recording:
        assert np.array_equal(recording.acquisition.listening, RECEIVE_MASK[[3, 1]])


def test_fields_that_are_none_and_paired_iq_are_read_from_npz(tmp_path):
    iq_pairs = np.stack([FRAMES[0].real, FRAMES[0].imag], axis=-1)
    np.savez(tmp_path / "in.npz", raw_data=iq_pairs, **asdict(ACQUISITION))
    with open_recording(tmp_path / "in.npz") as recording:
        assert recording.acquisition.is_equal_to(ACQUISITION)
        assert torch.equal(recording.frame(0), torch.from_numpy(FRAMES[0]))


@pytest.mark.parametrize(
    ("extra_variables", "expected_message"),
    [
        ({"is_iq": False}, "is_iq is False, but raw_data is IQ"),
        ({"start_times_s": np.zeros(5)}, "start_times_s and initial_times are one quantity"),
        ({"listening": RECEIVE_MASK.T}, "listening has shape"),
    ],
)
def test_contradictory_api_variables_are_rejected(tmp_path, extra_variables, expected_message):
    variables = build_acquisition_variables(ACQUISITION) | extra_variables
    with pytest.raises(InputError, match=expected_message):
        read_acquisition(save_file(tmp_path / "in.npz", variables))


@pytest.mark.parametrize("file_name", ARRAY_FILE_NAMES)
@pytest.mark.parametrize(
    ("variable", "values", "key"),
    [
        ("t0", 3.1e-6, "initial_times"),
        ("t0", 3.1, "initial_times"),
        ("startSample", 15, "initial_times"),
        ("beginn", np.linspace(1e-6, 4e-6, 5), "initial_times"),
        ("lag_us", 3.1, "initial_times"),
        ("tax", 1e6 * (TIMES_S + 3.1e-6), "initial_times"),
        ("apod", ACQUISITION.apodization, "tx_apodizations"),
        ("H", 30 * ACQUISITION.apodization.T, "tx_apodizations"),
        ("w", np.hanning(9), "tx_apodizations"),
        ("flip", np.array([1, -1, 1, -1, 1]), "tx_apodizations"),
        ("c", 1.48, "sound_speed"),
        ("v_longitudinal", 5900, "sound_speed"),
        ("ftx", 2e6, "center_frequency"),
        ("g", np.geomspace(1, 30, len(TIMES_S)), "tgc_gain_curve"),
        ("order", np.array([3, 1, 2, 6, 5, 4, 9, 8, 7]), "rx_aperture_indices"),
    ],
)
def test_unread_variable_that_could_replace_a_default_is_rejected(
    tmp_path, file_name, variable, values, key
):
    with pytest.raises(InputError, match=f"'{variable}' but no {key}"):
        read_acquisition(save_file(tmp_path / file_name, MINIMAL_VARIABLES | {variable: values}))


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
@pytest.mark.parametrize(
    ("variable", "values", "key", "key_value"),
    [
        ("latency", 9e-7, "t_peak", 9e-7),
        ("width", 1.5e-4, "element_width", 1.5e-4),
        ("c", 1480.0, "sound_speed", 1500.0),
    ],
)
def test_unread_variable_is_ignored_if_key_is_present(
    tmp_path, file_name, variable, values, key, key_value
):
    scan = build_acquisition_variables(ACQUISITION) | {"t_peak": 0.0, variable: values}
    scan.pop(key, None)
    if (file_name, key) != ("flat.hdf5", "t_peak"):  # that file's waveform gives the peak
        with pytest.raises(InputError, match=f"'{variable}' but no {key}"):
            read_acquisition(save_file(tmp_path / file_name, scan))
    actual = read_acquisition(save_file(tmp_path / file_name, scan | {key: key_value}))
    assert key_value in (actual.pulse_delay_s, actual.element_width_m, actual.sound_speed_m_s)


def test_unread_receive_mask_is_rejected(tmp_path):
    variables = build_acquisition_variables(ACQUISITION) | {"active": RECEIVE_MASK}
    with pytest.raises(InputError, match="'active' but no listening"):
        read_acquisition(save_file(tmp_path / "in.npz", variables))


@pytest.mark.parametrize("file_name", ["in.npz", "in.mat"])
def test_start_time_in_a_struct_or_dictionary_is_rejected(tmp_path, file_name):
    unrelated_fields = {
        "fs": ACQUISITION.sampling_frequency_hz,
        "c": 1540,
        "t0": 0.0,
        "name": "L11",
        "pitch": 2.5e-4,
    }
    path = tmp_path / file_name
    save_file(path, MINIMAL_VARIABLES | {"param": unrelated_fields})
    assert not read_acquisition(path).start_times_s.any()
    save_file(path, MINIMAL_VARIABLES | {"param": unrelated_fields | {"t0": 3e-6}})
    with pytest.raises(InputError, match=r"'param\.t0' but no initial_times"):
        read_acquisition(path)


@pytest.mark.parametrize("file_name", ["in.mat", "73.mat"])
def test_codes_in_a_struct_array_are_rejected(tmp_path, file_name):
    codes = np.r_[np.ones((1, 9)), ACQUISITION.apodization[1:]]  # the first row equals the default
    path = tmp_path / file_name
    if file_name == "in.mat":
        structs = np.array([(code,) for code in codes], [("Apod", object)])
        save_file(path, MINIMAL_VARIABLES | {"TX": structs})
    else:
        save_file(path, MINIMAL_VARIABLES)
        with h5py.File(path, "r+") as file:
            references = [
                [file.create_dataset(f"#refs#/{index}", data=code[:, None]).ref]
                for index, code in enumerate(codes)
            ]
            file.create_dataset("TX/Apod", data=references, dtype=h5py.ref_dtype)
    with pytest.raises(InputError, match=r"'TX\.Apod' but no tx_apodizations"):
        read_acquisition(path)


@pytest.mark.parametrize("file_name", ARRAY_FILE_NAMES)
def test_unrelated_workspace_variables_are_ignored(tmp_path, file_name):
    rate_hz = ACQUISITION.sampling_frequency_hz
    x_m = ACQUISITION.element_positions_m[:, 0]
    workspace = {
        "fs": rate_hz,
        "fc": 4e6,
        "c": 1540,
        "t0": 0,
        "dt": 1 / rate_hz,
        "t": TIMES_S,
        "z_mm": 770e3 * TIMES_S,
        "k": np.arange(1, 10),
        "xe": 1e3 * x_m,
        "p": 2.5e-4,
        "kerf": 2.5e-5,
        "lambda": 3.85e-4,
        "element_height": 5e-3,
        "depth": 0.04,
        "angles": np.linspace(-0.2, 0.2, 5),
        "apod": np.ones((5, 9)),
        "PRF": 5000,
        "pri": 2e-4,
        "nFrames": 1000,
        "bandwidth": 2e6,
        "gain": 30,
        "tol": 1e-6,
        "i": 3,
        "start_time": 1.8e9,
        "trace": FRAMES[0, 0, :, 0].real,
        "bmode": np.ones((50, 40)),
        "impulse_response": np.hanning(31),
    }
    expected = read_acquisition(save_file(tmp_path / file_name, MINIMAL_VARIABLES))
    actual = read_acquisition(save_file(tmp_path / file_name, MINIMAL_VARIABLES | workspace))
    assert actual.is_equal_to(expected)


@pytest.mark.parametrize("file_name", ARRAY_FILE_NAMES)
@pytest.mark.parametrize("shape", [(-1, 1), (1, -1)])
@pytest.mark.parametrize("n_transmits", [5, 1])
def test_vectors_may_be_rows_or_columns(tmp_path, file_name, shape, n_transmits):
    expected = ACQUISITION.select(range(n_transmits))
    gain = np.linspace(1, 2, ACQUISITION.n_samples)
    values = build_acquisition_variables(expected) | {
        "tgc_gain_curve": gain,
        "t_peak": np.zeros(n_transmits),
    }
    values = {
        key: np.reshape(value, shape) if np.squeeze(value).ndim < 2 else value
        for key, value in values.items()
    }
    path = save_file(tmp_path / file_name, values, FRAMES[:, :n_transmits])
    with open_recording(path) as recording:
        assert recording.acquisition.is_equal_to(expected)
        assert compute_error_db(recording.frame(0), FRAMES[0, :n_transmits] / gain[:, None]) < -120


@pytest.mark.parametrize("file_name", ARRAY_FILE_NAMES)
@pytest.mark.parametrize("kind", ["rf", "iq"])
def test_raw_data_may_have_zea_axes(tmp_path, file_name, kind):
    expected = with_sequence(make_probe(9, kind), "random", 5)
    gains = torch.tensor([1, -2, 3])[:, None, None, None]
    frames = simulate(make_small_wire_scene(), expected) * gains
    raw_data = (torch.view_as_real(frames) if expected.is_iq else frames[..., None]).numpy()
    path = tmp_path / file_name
    values = build_acquisition_variables(expected) | {"raw_data": raw_data}
    if file_name == "73.mat":
        save_mat_73(path, frames.numpy(), values)
        with h5py.File(path, "r+") as file:
            del file["raw_data"]
            file["raw_data"] = raw_data.T
    elif file_name == "in.mat":
        savemat(path, values)
    else:
        np.savez(path, **values)
    with open_recording(path, [4, 1]) as recording:
        assert recording.acquisition.is_equal_to(expected.select([4, 1]))
        assert torch.equal(recording.frame(1), frames[1, [4, 1]])


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"initial_times": np.full(5, 3.1e-3)}, "initial_times .* milliseconds"),
        ({"initial_times": np.full(5, -2e-4)}, "initial_times.* milliseconds"),
        ({"t_peak": 9e-5}, "t_peak in milliseconds"),
        ({"time_to_next_transmit": 200.0}, "time_to_next_transmit is 200 s.* microseconds"),
        ({"time_to_next_transmit": 0.2}, "time_to_next_transmit is 0.2 s.* milliseconds"),
        ({"time_to_next_transmit": np.nan}, "time_to_next_transmit must be finite"),
        ({"sampling_frequency": 2e4}, "sampling_frequency in kilohertz"),
        ({"center_frequency": 1.5e4}, "center_frequency in kilohertz"),
        (
            {"probe_geometry": 100 * ACQUISITION.element_positions_m},
            "probe_geometry in centimetres",
        ),
        ({"element_width": 0.0225}, "element_width .* centimetres"),
        ({"lens_thickness": 0.06, "lens_sound_speed": 1000}, "lens_thickness .* centimetres"),
    ],
)
def test_implausible_units_are_rejected(tmp_path, file_name, overrides, expected_message):
    variables = build_acquisition_variables(ACQUISITION) | overrides
    with pytest.raises(InputError, match=expected_message):
        read_acquisition(save_file(tmp_path / file_name, variables))


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [("initial_time", 2.07e-3, "milliseconds"), ("PRF", 5.0, "hertz")],
)
def test_implausible_units_are_rejected_in_uff(tmp_path, key, value, expected_message):
    path = tmp_path / "in.uff"
    write_uff(path, "plane", "rf", 3)
    with h5py.File(path, "r+") as file:
        group = file["channel_data"]
        if key not in group:
            group.copy("initial_time", key)
        group[key][()] = value
    with pytest.raises(InputError, match=expected_message):
        read_acquisition(path)


def test_long_water_path_and_pause_between_frames_are_accepted(tmp_path):
    expected = replace(ACQUISITION, start_times_s=np.full(5, 4e-4))
    intervals_s = np.array([[1e-3, 1e-3, 1e-3, 1e-3, 60]])
    frames = torch.from_numpy(FRAMES)
    path = write_zea(tmp_path / "in.hdf5", expected, frames, time_to_next_transmit=intervals_s)
    with open_recording(path) as recording:
        assert recording.acquisition.start_times_s == pytest.approx(expected.start_times_s)
        assert recording.frame_period_s == pytest.approx(60.004)


def test_truncated_mat_file_leaves_no_unraisable_error(tmp_path, monkeypatch):
    path = tmp_path / "in.mat"
    savemat(path, {"raw_data": np.ones((200, 9, 5))})
    path.write_bytes(path.read_bytes()[:30000])
    unraisable_errors = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable_errors.append)
    with pytest.raises(InputError, match="middle of raw_data") as error_info:
        read_acquisition(path)
    # A reference cycle makes the garbage collector finalize the traceback's stack frames.
    error_info.value.cycle = error_info.value
    del error_info
    gc.collect()
    assert not unraisable_errors
