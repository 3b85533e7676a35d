"""MATLAB and UFF results preserve the contents of the zea result, and UFF follows USTB's layout."""

from dataclasses import asdict, replace

import h5py
import numpy as np
import pytest

from dbrefocus import InputError
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.simulator import simulate
from tests.files import read_frame, write_zea
from tests.io.test_conventions import make_pulse_waveforms
from tests.support import compute_error_db, make_probe, make_small_wire_scene

pytest.importorskip("pyuff_ustb")

ACQUISITION = with_sequence(make_probe(8, pulse_delay_s=2.1e-6), "random", 3)
FRAME = simulate(make_small_wire_scene(), ACQUISITION)
PULSE_METADATA = {
    "t_peak": {"t_peak": 2.1e-6},
    "waveform and lens": {
        "waveforms_two_way": make_pulse_waveforms(1.4e-6, 3),
        "probe": {"lens_thickness": 1e-3, "lens_sound_speed": 1000},
    },
    "unspecified": {},
}
#: The assignable properties of USTB's classes that the UFF writer uses.
USTB_PROPERTIES = {
    "uff.channel_data": "sampling_frequency initial_time sound_speed modulation_frequency "
    "sequence probe data PRF pulse",
    "uff.wave": "wavefront source origin apodization probe delay sound_speed",
    "uff.apodization": "f_number window MLA MLA_overlap tilt minimum_aperture maximum_aperture "
    "apodization_vector",
    "uff.probe": "origin geometry",
    "uff.point": "distance azimuth elevation",
    "uff.pulse": "center_frequency",
}


def list_hdf5_contents(path):
    """Return every dataset and attribute by path, except the samples and the settings."""
    contents = {}

    def add_item(name, item):
        contents.update({f"{name}@{key}": value for key, value in item.attrs.items()})
        if isinstance(item, h5py.Dataset) and not name.endswith(("raw_data", "settings")):
            contents[name] = np.asarray(item[()])

    with h5py.File(path) as file:
        add_item("", file)
        file.visititems(add_item)
    return contents


@pytest.mark.parametrize("suffix", [".mat", ".uff"])
@pytest.mark.parametrize("pulse", PULSE_METADATA)
def test_round_trip_keeps_the_scan_and_the_metadata(run_cli, tmp_path, suffix, pulse):
    intervals_s = np.array([[1e-4, 1e-4, pause_s] for pause_s in (0.01, 0.05, 0.02)])
    input_path = write_zea(
        tmp_path / "in.hdf5",
        ACQUISITION,
        [FRAME, 2 * FRAME, 3 * FRAME],
        time_to_next_transmit=intervals_s,
        tgc_gain_curve=np.linspace(1, 2, ACQUISITION.n_samples),
        **PULSE_METADATA[pulse],
    )
    with h5py.File(input_path, "r+") as file:
        file.attrs["acquisition_time"] = "2026-03-04T05:06:07+00:00"
        file["probe/name"] = "P4-2"
        file["probe/element_width"] = np.float32(2e-4)
        file["metadata/annotations/label"] = ["early", "middle", "später"]
        file["metadata/ecg/samples"] = np.arange(7, dtype=np.float32)
        file["metadata/ecg/start_time_offset"] = np.float32(0.5)
    output_paths = []
    for name in ("result.hdf5", f"result{suffix}"):
        assert run_cli("recover", input_path, "-o", tmp_path / name, "--method", "tsvd") == 0
        output_paths.append(tmp_path / f"{name}.hdf5")
        options = "--method", "tsvd", "--frames", "1,2"
        assert run_cli("recover", tmp_path / name, "-o", output_paths[-1], *options) == 0
    expected, actual = map(list_hdf5_contents, output_paths)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=1e-5, atol=1e-14, err_msg=name)
        else:
            assert np.array_equal(actual[name], values), name
    durations_s = actual["tracks/track_0/scan/time_to_next_transmit"].sum(axis=1)
    assert durations_s == pytest.approx([0.0502, 0.0202])
    assert compute_error_db(*map(read_frame, output_paths)) < -100


@pytest.mark.parametrize("suffix", [".mat", ".uff"])
def test_stored_calibration_keeps_the_pulse_delay(run_cli, tmp_path, suffix):
    input_path = write_zea(tmp_path / "in.hdf5", ACQUISITION, [FRAME], t_peak=2.1e-6)
    options = "--samples", 0, "--iterations", 3, "--force"
    output_path = tmp_path / "out.hdf5"
    calibrations = []
    frames = []
    for result_path in (tmp_path / "result.hdf5", tmp_path / f"result{suffix}"):
        assert run_cli("recover", input_path, "-o", result_path, "--no-calibrate", *options) == 0
        with open_recording(result_path) as recording:
            calibrations.append(recording.calibration(0))
        assert (
            run_cli(
                "recover", input_path, "-o", output_path, "--calibration", result_path, *options
            )
            == 0
        )
        frames.append(read_frame(output_path))
    assert calibrations[1].pulse_delay_s == pytest.approx(2.1e-6, abs=1e-7)
    np.testing.assert_equal(*map(asdict, calibrations))
    assert compute_error_db(*frames) < -100


def assert_valid_ustb_object(item):
    """Assert what `uff.read_object` requires of an item and its children."""
    for key in ("name", "class"):  # MATLAB reads a scalar string of fixed length as char
        assert isinstance(item.attrs[key], np.bytes_), item.name
    matlab_class = item.attrs["class"].decode()
    if matlab_class == "single":
        parts = [item["real"], item["imag"]] if item.attrs["complex"] else [item]
        for part in parts:
            assert part.dtype.kind == "f" or part.name.endswith("zea_metadata"), item.name
    elif matlab_class in ("char", "uff.window", "uff.wavefront"):
        assert isinstance(item, h5py.Dataset)
    else:
        if matlab_class == "cell" or item.attrs["size"].prod() > 1:
            assert len(item) == item.attrs["size"].prod()
        else:
            assert {child.attrs["name"].decode() for child in item.values()} == set(item)
            assert set(item) <= set(USTB_PROPERTIES[matlab_class].split())
        for child in item.values():
            assert_valid_ustb_object(child)


@pytest.mark.parametrize("kind", ["iq", "rf"])
def test_uff_result_follows_ustb_layout_and_time_origin(run_cli, tmp_path, kind):
    acquisition = with_sequence(make_probe(8, kind, pulse_delay_s=2.1e-6), "hadamard", 8)
    frame = simulate(make_small_wire_scene(), acquisition)
    path = tmp_path / "out.uff"
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [frame], t_peak=2.1e-6)
    assert run_cli("recover", input_path, "-o", path, "--method", "tsvd") == 0
    with h5py.File(path, "r+") as file:
        assert file.attrs["version"].tolist() == [b"v1.2.0"]
        for item in file.values():
            assert_valid_ustb_object(item)
        file["dbrefocus/format_version"][0, 0] = 3
    with pytest.raises(InputError, match="newer dbrefocus"), open_recording(path):
        pass
    with h5py.File(path, "r+") as file:
        del file["dbrefocus"]  # only the objects that USTB reads remain
    with open_recording(path) as recording:
        assert recording.acquisition.pulse_delay_s == 0
        stored_acquisition = replace(recording.acquisition, demodulation_frequency_hz=4e6)
        expected = simulate(make_small_wire_scene(), stored_acquisition)
        assert compute_error_db(recording.frame(0), expected) < -50
