"""Optional metadata in recordings, and variables that are misspelled or nested."""

import io
import struct
from dataclasses import replace

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from dbrefocus import InputError
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.scenes import Scene
from dbrefocus.simulation.simulator import simulate
from tests.files import build_scan_parameters, read_frame, read_result_dataset, write_zea
from tests.io.test_conventions import make_pulse_waveforms
from tests.io.test_formats import (
    WRITERS_BY_FILE_NAME,
    build_acquisition_variables,
    make_diverging_acquisition,
    save_mat,
    save_mat_73,
    save_npz,
    write_uff,
)
from tests.support import compute_error_db, make_probe, make_small_wire_scene

ACQUISITION = make_diverging_acquisition("rf")
FRAMES = simulate(make_small_wire_scene(), ACQUISITION)[None].numpy()
HADAMARD = with_sequence(make_probe(8, "rf", pulse_delay_s=1e-6), "hadamard", 8)
IS_ODD_TRANSMIT = np.arange(8) % 2
MAT_HEADER_BYTES = 128


def build_renamed_variables(old_key, new_key):
    """Return the variables of `ACQUISITION`, with `old_key` renamed to `new_key`."""
    variables = build_acquisition_variables(ACQUISITION)
    return {new_key if key == old_key else key: value for key, value in variables.items()}


def pack_mat_element(data_type, data):
    """Return a MAT-file data element: its tag, then `data` padded to a multiple of 8 bytes."""
    padding = b"\0" * (-len(data) % 8)
    return struct.pack("<II", data_type, len(data)) + data + padding


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
def test_variable_names_are_case_insensitive(tmp_path, file_name):
    variables = build_renamed_variables("initial_times", "Initial_Times")
    WRITERS_BY_FILE_NAME[file_name](tmp_path / file_name, FRAMES, variables)
    with open_recording(tmp_path / file_name) as recording:
        assert recording.acquisition.is_equal_to(ACQUISITION)


@pytest.mark.parametrize("file_name", WRITERS_BY_FILE_NAME)
@pytest.mark.parametrize(
    ("key", "similar_key"),
    [
        ("initial_times", "initial_time"),
        ("sound_speed", "speed_of_sound"),
        ("sound_speed", "soundSpeed"),
        ("tx_apodizations", "tx_apodization"),
        ("center_frequency", "centre_frequency"),
    ],
)
def test_similar_name_is_reported_only_if_key_is_missing(
    run_cli, tmp_path, file_name, key, similar_key
):
    path = tmp_path / file_name
    save_file = WRITERS_BY_FILE_NAME[file_name]
    save_file(path, FRAMES, build_renamed_variables(key, similar_key))
    assert f"'{similar_key}' but no {key}" in run_cli("inspect", path)
    variables = build_acquisition_variables(ACQUISITION) | {similar_key: 1.0, "frequency": 2.0}
    save_file(path, FRAMES, variables)
    assert run_cli("inspect", path) == 0


@pytest.mark.parametrize("file_name", ["in.mat", "73.mat", "in.npz"])
def test_variable_nested_in_struct_is_reported(run_cli, tmp_path, file_name):
    path = tmp_path / file_name
    variables = build_acquisition_variables(ACQUISITION)
    nested = {"medium": {"sound_speed": variables.pop("sound_speed")}}
    if file_name == "73.mat":
        save_mat_73(path, FRAMES, variables)
        with h5py.File(path, "r+") as file:
            file["scan/medium/sound_speed"] = 1480.0
    else:
        WRITERS_BY_FILE_NAME[file_name](path, FRAMES, variables | {"scan": nested})
    assert "'sound_speed' is inside 'scan'" in run_cli("inspect", path)


def test_mat_file_with_scan_variable_is_not_detected_as_zea(tmp_path):
    variables = build_acquisition_variables(ACQUISITION) | {"scan": 3.0}
    save_mat_73(tmp_path / "in.mat", FRAMES, variables)
    with open_recording(tmp_path / "in.mat") as recording:
        assert recording.acquisition.is_equal_to(ACQUISITION)


def test_opaque_matlab_object_is_skipped(tmp_path):
    payload = io.BytesIO()
    savemat(payload, {"x": np.uint32([[1]])})
    array_flags = pack_mat_element(6, struct.pack("<II", 17, 0))  # class 17 is an opaque object
    names = b"".join(pack_mat_element(1, name) for name in (b"note", b"MCOS", b"string"))
    opaque_object = pack_mat_element(
        14, array_flags + names + payload.getvalue()[MAT_HEADER_BYTES:]
    )
    path = tmp_path / "in.mat"
    save_mat(path, FRAMES, build_acquisition_variables(ACQUISITION))
    contents = path.read_bytes()
    path.write_bytes(contents[:MAT_HEADER_BYTES] + opaque_object + contents[MAT_HEADER_BYTES:])
    with open_recording(path) as recording:
        assert recording.acquisition.is_equal_to(ACQUISITION)


def test_pulse_delay_is_estimated_unless_file_specifies_it(run_cli, tmp_path, draw_image):
    positions_m = make_probe(64).element_positions_m * 1.3
    probe = make_probe(64, element_positions_m=positions_m, n_samples=150)
    acquisition = replace(with_sequence(probe, "plane", 1), delays_s=np.zeros((1, 64)))
    scene = Scene(np.outer([5e-3, 9e-3, 13e-3, 17e-3], [0, 0, 1]), np.array([1, 4, 1.5, 2]))
    frames = simulate(scene, replace(acquisition, pulse_delay_s=2.6e-6))[None].numpy()
    variables = build_acquisition_variables(acquisition)

    def find_peak_depth_mm(path):
        _, z_mm, image_db = draw_image(path)
        return float(z_mm[image_db.amax(dim=1).argmax()])

    save_mat(tmp_path / "in.mat", frames, variables)
    assert find_peak_depth_mm(tmp_path / "in.mat") == pytest.approx(9, abs=0.4)
    save_npz(tmp_path / "in.npz", frames, variables | {"t_peak": 0.0})
    assert find_peak_depth_mm(tmp_path / "in.npz") == pytest.approx(11, abs=0.4)
    assert run_cli("recover", tmp_path / "in.mat", "-o", tmp_path / "o.h5", "--method", "tsvd") == 0
    assert find_peak_depth_mm(tmp_path / "o.h5") == pytest.approx(9, abs=0.25)


@pytest.mark.parametrize("variant", ["t_peak", "waveforms", "sign", "harmonic"])
def test_per_transmit_pulse_delay_and_polarity_are_applied(run_cli, tmp_path, variant):
    extra_delays_s = IS_ODD_TRANSMIT * 3.7e-7 * (variant in ("t_peak", "waveforms"))
    signs = 1 - 2 * IS_ODD_TRANSMIT[:, None] * (variant in ("sign", "harmonic"))
    weights = HADAMARD.apodization * (1 if variant == "harmonic" else signs)
    delays_s = extra_delays_s[:, None] + HADAMARD.delays_s
    frame = simulate(
        make_small_wire_scene(), replace(HADAMARD, delays_s=delays_s, apodization=weights)
    )
    variables = build_acquisition_variables(HADAMARD)
    if variant == "t_peak":
        variables["t_peak"] = 1e-6 + extra_delays_s
    else:
        pulses = [make_pulse_waveforms(1e-6 + delay_s, 1) for delay_s in extra_delays_s]
        variables["waveforms_two_way"] = np.concatenate(pulses) * signs
    if variant == "harmonic":
        variables["center_frequency"] /= 2
    input_path = tmp_path / "in.npz"
    save_npz(input_path, frame[None].numpy(), variables)
    assert run_cli("recover", input_path, "-o", tmp_path / "out.hdf5", "--method", "tsvd") == 0
    expected = simulate(make_small_wire_scene(), HADAMARD.to_multistatic())
    assert compute_error_db(read_frame(tmp_path / "out.hdf5"), expected) < -50


def test_different_waveform_shapes_are_rejected_unless_deselected(tmp_path):
    second_pulses = IS_ODD_TRANSMIT[:, None] * make_pulse_waveforms(3e-6, 8)
    waveforms = make_pulse_waveforms(1e-6, 8) + second_pulses
    frame = simulate(make_small_wire_scene(), HADAMARD)
    path = write_zea(tmp_path / "in.hdf5", HADAMARD, [frame], waveforms_two_way=waveforms)
    with pytest.raises(InputError, match="shape differs"), open_recording(path):
        pass
    with open_recording(path, [0, 2]) as recording:
        assert recording.pulse_peak_s == pytest.approx(1e-6)


def test_uff_waves_use_per_wave_sound_speed_and_stored_apodization(tmp_path):
    path = tmp_path / "in.uff"
    expected = write_uff(path, "plane", "rf", 3)
    weights = np.hamming(9)
    with h5py.File(path, "r+") as file:
        file["channel_data/sound_speed"][()] = 1460
        for wave in file["channel_data/sequence"].values():
            wave["apodization_values"] = weights[None]
    with open_recording(path) as recording:
        actual = recording.acquisition
    assert actual.sound_speed_m_s == 1460
    assert actual.delays_s == pytest.approx(expected.delays_s, abs=1e-12)
    assert actual.apodization == pytest.approx(np.tile(weights, (3, 1)))


def test_interleaved_tracks_preserve_frame_timing(run_cli, tmp_path, capsys):
    zea = pytest.importorskip("zea")
    scan = build_scan_parameters(ACQUISITION) | {"time_to_next_transmit": np.full((4, 5), 8e-3)}
    scan = {key: np.float32(value) for key, value in scan.items()}
    tracks = [
        {"label": "push", "scan": scan, "transmit_only": True},
        {"label": "imaging", "scan": scan, "data": {"raw_data": FRAMES.repeat(4, 0)[..., None]}},
    ]
    ecg = {
        "samples": np.zeros(9, np.float32),
        "start_time_offset": np.float32(0.01),
        "sampling_frequency": np.float32(50),
    }
    input_path = tmp_path / "in.hdf5"
    zea.File.create(
        input_path,
        tracks=tracks,
        metadata={"ecg": ecg},
        probe={"probe_geometry": np.float32(ACQUISITION.element_positions_m)},
        track_schedule=np.int32(np.tile(np.repeat([0, 1], 5), 4)),
        acquisition_time="2026-03-04T05:06:07+00:00",
    )
    assert run_cli("inspect", input_path) == 0
    assert "4 at 12.5 a second" in capsys.readouterr().out
    assert "only transmits" in run_cli("inspect", input_path, "--track", "push")
    output_path = tmp_path / "out.hdf5"
    assert (
        run_cli("recover", input_path, "-o", output_path, "--frames", "2,3", "--method", "tsvd")
        == 0
    )
    with zea.File(output_path) as file:
        file.validate_spec()
        assert file.load_parameters().time_to_next_transmit.sum(axis=1) == pytest.approx([0.08] * 2)
        assert file["metadata/ecg/start_time_offset"][()] == pytest.approx(0.01 - 0.04 - 2 * 0.08)
        assert file.attrs["acquisition_time"] == "2026-03-04T05:06:07+00:00"
    assert read_result_dataset(output_path, "valid").all()
