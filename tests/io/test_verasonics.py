"""Verasonics workspaces, read from .mat files and with `from_verasonics`."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch

from dbrefocus import InputError, Plan, Scanner, from_verasonics
from dbrefocus.io.formats import list_track_labels, open_recording
from tests.files import read_frame
from tests.scanners import (
    CONNECTOR_CHANNELS,
    N_ELEMENTS,
    PERIOD_S,
    build_verasonics_workspace,
    make_scanner_acquisition,
    save_workspace_v7,
    save_workspace_v73,
    simulate_adc_counts,
    simulate_quadrature_counts,
)
from tests.support import DEVICE, compute_error_db

ACQUISITION = make_scanner_acquisition()
FRAME = simulate_adc_counts(ACQUISITION)
parametrize_mat_versions = pytest.mark.parametrize(
    "save_workspace", [save_workspace_v7, save_workspace_v73], ids=["v7", "v7.3"]
)


def read_workspace_recording(tmp_path, variables, save_workspace=save_workspace_v7, track=None):
    """Save `variables` as in.mat, and return the closed recording and a list of its raw frames."""
    with open_recording(save_workspace(tmp_path / "in.mat", variables), track=track) as recording:
        return recording, [recording.read_raw_frame(index) for index in range(recording.n_frames)]


def assert_acquisitions_equal(actual, expected):
    """Assert that the geometry, transmits, timing and sampling agree to rounding error."""
    for name in (
        "element_positions_m",
        "delays_s",
        "apodization",
        "start_times_s",
        "pulse_delay_s",
        "sampling_frequency_hz",
        "demodulation_frequency_hz",
        "effective_width_m",
        "frame_shape",
    ):
        np.testing.assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=1e-9, atol=1e-15, err_msg=name
        )


def duplicate_events(variables, transform_transmit=lambda fields: fields, **receive_overrides):
    """Follow each transmit event of a one-frame workspace with a copy; return `variables`.

    Each copy has a new `TX`, made by `transform_transmit`, and a new `Receive` with
    `receive_overrides`. `variables` is modified in place, and its final jump event is removed.
    """
    n_transmits = len(variables["TX"])
    events = variables["Event"][:n_transmits]
    variables["TX"] += [transform_transmit(transmit) for transmit in variables["TX"]]
    variables["Receive"] += [receive | receive_overrides for receive in variables["Receive"]]
    variables["Event"] = []
    for event in events:
        duplicate = event | {"tx": event["tx"] + n_transmits, "rcv": event["rcv"] + n_transmits}
        variables["Event"] += [event, duplicate]
    return variables


@parametrize_mat_versions
@pytest.mark.parametrize(
    ("kind", "mode", "units"),
    [("rf", "NS200BW", "mm"), ("iq", "BS100BW", "wavelengths"), ("bandpass", "BS67BW", "mm")],
)
def test_ring_buffer_is_read_in_order_for_each_mode_and_unit(
    tmp_path, save_workspace, kind, mode, units
):
    acquisition = make_scanner_acquisition(kind)
    if acquisition.is_iq:
        stored_counts, expected_counts = simulate_quadrature_counts(acquisition)
    else:
        stored_counts = expected_counts = simulate_adc_counts(acquisition)
    buffer_frames = [2 * stored_counts, 3 * stored_counts, stored_counts]
    variables = build_verasonics_workspace(acquisition, buffer_frames, units, mode)
    variables["Resource"]["RcvBuffer"]["lastFrame"] = 2.0
    recording, frames = read_workspace_recording(tmp_path, variables, save_workspace)
    assert_acquisitions_equal(recording.acquisition, acquisition)
    assert recording.frame_period_s == pytest.approx(6e-4)
    for gain, actual in enumerate(frames, 1):
        expected = acquisition.convert_frame(gain * expected_counts, "cpu")
        assert torch.equal(actual.real, expected.real)
        if acquisition.is_iq:  # Q is interpolated between rounded counts
            assert compute_error_db(actual, expected) < -45


@parametrize_mat_versions
def test_single_transmit_in_single_frame_is_read(tmp_path, save_workspace):
    acquisition = make_scanner_acquisition(n_transmits=1)
    expected = simulate_adc_counts(acquisition)
    variables = build_verasonics_workspace(acquisition, [expected])
    _, frames = read_workspace_recording(tmp_path, variables, save_workspace)
    assert np.array_equal(frames[0], expected)


def test_ensemble_in_one_buffer_frame_is_split_into_frames(tmp_path):
    expected = [FRAME * gain for gain in range(1, 5)]
    variables = build_verasonics_workspace(ACQUISITION, expected, ensemble_size=2)
    recording, actual = read_workspace_recording(tmp_path, variables, save_workspace_v73)
    assert_acquisitions_equal(recording.acquisition, ACQUISITION)
    assert np.array_equal(actual, expected)


def test_accumulated_repeats_are_averaged(tmp_path):
    variables = duplicate_events(build_verasonics_workspace(ACQUISITION, [2 * FRAME]), mode=1.0)
    recording, (actual,) = read_workspace_recording(tmp_path, variables)
    assert_acquisitions_equal(recording.acquisition, ACQUISITION)
    assert np.array_equal(actual, FRAME)


def test_accumulated_transmit_subapertures_are_summed(tmp_path):
    left_weights = 1.0 * (np.arange(N_ELEMENTS) < 5)
    left_acquisition = replace(ACQUISITION, apodization=np.tile(left_weights, (3, 1)))
    variables = build_verasonics_workspace(left_acquisition, [FRAME])
    delay_rows = iter(ACQUISITION.delays_s / PERIOD_S)
    duplicate_events(
        variables, lambda tx: tx | {"Apod": 1 - left_weights, "Delay": next(delay_rows)}, mode=1.0
    )
    recording, _ = read_workspace_recording(tmp_path, variables)
    assert_acquisitions_equal(recording.acquisition, ACQUISITION)


def test_accumulated_pulse_inversion_is_rejected_unless_harmonic():
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    duplicate_events(variables, lambda tx: tx | {"waveform": 2.0}, mode=1.0)
    variables["TW"].append(variables["TW"][0] | {"Parameters": np.array([4, 0.67, 2, -1])})
    with pytest.raises(InputError, match="pulses cancel"):
        from_verasonics(variables)
    for waveform in variables["TW"]:  # halve the transmit frequency
        waveform["Parameters"] = waveform["Parameters"] * [0.5, 1, 1, 1]
    setup = from_verasonics(variables)
    assert_acquisitions_equal(setup.acquisition, ACQUISITION)
    assert setup.center_frequency_hz == 2e6


def test_multiplexed_receive_subapertures_are_merged(tmp_path):
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    is_left = np.arange(N_ELEMENTS) < 6
    channel_table = np.zeros((N_ELEMENTS, 3))  # (element, aperture); 0 is disconnected
    channel_table[is_left, 0] = np.arange(1, 7)
    channel_table[~is_left, 1] = np.arange(6, 0, -1)
    channel_table[:, 2] = np.arange(1, 13)
    variables["Trans"]["HVMux"] = {"Aperture": channel_table}
    variables["TX"] = [transmit | {"aperture": 3.0} for transmit in variables["TX"]]
    variables["Receive"] = [
        receive | {"aperture": 1.0, "Apod": np.ones(6)} for receive in variables["Receive"]
    ]
    duplicate_events(variables, aperture=2.0)
    for receive in variables["Receive"][3:]:
        receive |= {key: receive[key] + 1536 for key in ("startSample", "endSample")}
    variables["RcvData"][0, 0] = np.r_[FRAME[..., :6], FRAME[..., :5:-1]].reshape(-1, 6)
    recording, (actual,) = read_workspace_recording(tmp_path, variables)
    assert_acquisitions_equal(recording.acquisition, ACQUISITION)
    assert np.array_equal(actual, FRAME)


@parametrize_mat_versions
def test_receive_buffers_are_tracks(tmp_path, save_workspace):
    variables = duplicate_events(build_verasonics_workspace(ACQUISITION, [FRAME]), bufnum=2.0)
    buffer_cells = np.empty((2, 1), object)
    for index, gain in enumerate((1, 2)):
        buffer_cells[index, 0] = variables["RcvData"][0, 0] * np.int16(gain)
    variables["RcvData"] = buffer_cells
    _, frames = read_workspace_recording(tmp_path, variables, save_workspace, track="buffer_2")
    assert np.array_equal(frames[0], 2 * FRAME)
    assert list_track_labels(tmp_path / "in.mat") == ["buffer_1", "buffer_2"]


@parametrize_mat_versions
@pytest.mark.parametrize("missing_names", [["TX"], ["Event"], ["TX", "Event"], ["RcvData"]])
def test_missing_variables_are_reported(run_cli, tmp_path, save_workspace, missing_names):
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    for name in missing_names:
        del variables[name]
    input_path = save_workspace(tmp_path / "in.mat", variables)
    message = run_cli("recover", input_path, "-o", tmp_path / "out.hdf5")
    reported_names = message.split("lacks")[1].split(":")[0]
    assert all(name in reported_names for name in missing_names)
    assert [path.name for path in tmp_path.iterdir()] == ["in.mat"]


@pytest.mark.parametrize(
    ("name", "overrides", "expected_message"),
    [
        ("Receive", {"startSample": np.zeros(0)}, "startSample is missing"),
        ("Receive", {"sampleMode": "NS200BWI"}, "sampleMode is 'NS200BWI'"),
        ("Receive", {"startSample": 9001.0, "endSample": 9512.0}, "the buffer has 1613 rows"),
        ("Event", {"tx": 9.0}, "tx is 9, but TX has 3"),
        ("TX", {"Delay": np.zeros(5)}, "Delay has 5 values"),
    ],
)
def test_invalid_struct_field_is_reported(tmp_path, name, overrides, expected_message):
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    variables[name] = [fields | overrides for fields in variables[name]]
    with pytest.raises(InputError, match=expected_message):
        read_workspace_recording(tmp_path, variables)


def test_scanner_on_raw_buffer_matches_recover_command(run_cli, tmp_path):
    times_s = ACQUISITION.start_times_s[0] + np.arange(512) / 16e6
    gain = 10 ** (times_s / 0.8e-6 * 15 / 1023 * 2)
    variables = build_verasonics_workspace(ACQUISITION, [simulate_adc_counts(ACQUISITION, gain)])
    variables["TGC"] = {"Waveform": np.minimum(15.0 * np.arange(512), 1023)}
    setup = from_verasonics(variables)
    np.testing.assert_allclose(setup.time_gain, gain)
    input_path = save_workspace_v7(tmp_path / "in.mat", variables)
    assert run_cli("recover", input_path, "-o", tmp_path / "out.hdf5", "--samples", 0) == 0
    plan = Plan(setup.acquisition, device=DEVICE)
    with Scanner(plan, layout=setup.layout, time_gain=setup.time_gain, samples=0) as scanner:
        output = scanner.process(np.asfortranarray(variables["RcvData"][0, 0]))
    actual = output.mean.cpu() * torch.tensor(gain)[:, None]
    assert compute_error_db(actual, read_frame(tmp_path / "out.hdf5")) < -50


@pytest.mark.parametrize("command", ["inspect", "image", "validate"])
def test_cli_commands_read_verasonics_workspace(run_cli, tmp_path, command):
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    input_path = save_workspace_v73(tmp_path / "in.mat", variables)
    output_options = ("-o", tmp_path / "out.png") if command == "image" else ()
    assert run_cli(command, input_path, *output_options) == 0


@pytest.mark.parametrize(("kind", "mode"), [("rf", "NS200BW"), ("iq", "BS100BW")])
def test_reader_matches_zea_converter(tmp_path, monkeypatch, kind, mode):
    converter = pytest.importorskip("zea.data.convert.verasonics")
    # zea detects a dataset of references by its fill value, for which h5py 3.16 returns None.
    fill_value = property(lambda dataset: h5py.Reference() if dataset.dtype.hasobject else 0)
    monkeypatch.setattr(h5py.Dataset, "fillvalue", fill_value)
    true_acquisition = make_scanner_acquisition(kind)
    counts = simulate_adc_counts(true_acquisition)
    variables = build_verasonics_workspace(
        true_acquisition, [counts, 2 * counts, 3 * counts], mode=mode
    )
    variables["Resource"]["RcvBuffer"]["lastFrame"] = 1.0
    variables["save_raw_version"] = 1.0
    variables["TGC"] = {"Waveform": np.minimum(15.0 * np.arange(512), 1023)}
    variables["Receive"] = [receive | {"startDepth": 0.0} for receive in variables["Receive"]]
    variables["Trans"]["ConnectorES"] = CONNECTOR_CHANNELS[:, None] + 1.0  # zea ignores the adapter
    recording, frames = read_workspace_recording(tmp_path, variables, save_workspace_v73)
    acquisition = recording.acquisition
    with converter.VerasonicsFile(tmp_path / "in.mat") as zea_file:
        transmits, receives, intervals_s = zea_file.read_transmit_events()
        samples = torch.stack([acquisition.view_frame(frame) for frame in frames]).squeeze()
        zea_samples = zea_file.read_raw_data().squeeze()
        if acquisition.is_iq:  # zea does not correct the quarter-sample delay of Q
            lags = np.arange(acquisition.n_samples)[:, None] - np.arange(acquisition.n_samples)
            expected_q = np.sinc(lags - 0.25) @ zea_samples[..., 1]
            assert compute_error_db(samples[..., 1], expected_q) < -45
            samples = samples[..., 0]
            zea_samples = zea_samples[..., 0]
        comparisons = [
            (samples, zea_samples),
            (
                (acquisition.delays_s, acquisition.apodization),
                zea_file.read_t0_delays_apod(transmits),
            ),
            (acquisition.start_times_s, zea_file.read_initial_times(receives)),
            (acquisition.element_positions_m, zea_file.probe.geometry),
            (acquisition.sampling_frequency_hz, zea_file.sampling_frequency),
            (acquisition.time_to_next_transmit_s[:-1], intervals_s[0, :-1]),
            (recording.time_gain, zea_file.tgc_gain_curve),
        ]
    for actual, expected in comparisons:
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-15)


def test_truncated_workspace_is_reported_as_damaged(run_cli, tmp_path):
    path = save_workspace_v7(tmp_path / "in.mat", build_verasonics_workspace(ACQUISITION, [FRAME]))
    contents = path.read_bytes()
    for byte_count in (len(contents) // 2, len(contents) - 9):
        path.write_bytes(contents[:byte_count])
        assert "may be damaged" in run_cli("inspect", path)
