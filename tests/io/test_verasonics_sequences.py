"""Verasonics adapters, waveforms, sampling rates and loops, in files and in a `Scanner`."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.signal
from scipy.io import loadmat

from dbrefocus import InputError, Plan, Scanner, from_verasonics
from dbrefocus.io.formats import open_recording
from tests.files import read_frame
from tests.io.test_verasonics import (
    ACQUISITION,
    FRAME,
    assert_acquisitions_equal,
    duplicate_events,
    parametrize_mat_versions,
    read_workspace_recording,
)
from tests.scanners import (
    CONNECTOR_CHANNELS,
    N_ELEMENTS,
    build_verasonics_workspace,
    make_scanner_acquisition,
    save_workspace_v7,
    simulate_adc_counts,
)
from tests.support import DEVICE, compute_error_db, get_sample_path

CODES = np.random.default_rng(1).choice([-1.0, 1.0], (3, N_ELEMENTS))
CODED_ACQUISITION = replace(ACQUISITION, apodization=CODES)


def recover_frame(acquisition, frame, layout=None):
    """Return the Tikhonov recovery of `frame` by a `Scanner`."""
    plan = Plan(acquisition, "tikhonov", gamma=0.1, device=DEVICE)
    with Scanner(plan, layout=layout, image=False) as scanner:
        output = scanner.process(frame)
    assert output.error is None
    return output.mean


def assert_workspace_matches(
    tmp_path, variables, acquisition, frame, save_workspace=save_workspace_v7
):
    """Assert that the file reader and `from_verasonics` both give `acquisition` and `frame`."""
    recording, (actual,) = read_workspace_recording(tmp_path, variables, save_workspace)
    assert_acquisitions_equal(recording.acquisition, acquisition)
    assert compute_error_db(actual, frame) < -120
    setup = from_verasonics(variables)
    actual = recover_frame(setup.acquisition, variables["RcvData"][0, 0], setup.layout)
    assert compute_error_db(actual, recover_frame(acquisition, frame)) < -100


def set_waveforms(variables, waveforms):
    """Assign one of `waveforms` to each transmit, in place, and return `variables`."""
    variables["TW"] = [waveform | {"peak": 1.5} for waveform in waveforms]
    variables["TX"] = [tx | {"waveform": index + 1.0} for index, tx in enumerate(variables["TX"])]
    return variables


def make_parametric_waveform(polarities, duty_cycles=0.67, frequencies_mhz=4.0):
    """Return a parametric `TW`. Each argument is a scalar or one value per element."""
    columns = np.broadcast_arrays(frequencies_mhz, duty_cycles, 2.0, polarities)
    return {"type": "parametric", "Parameters": np.stack(columns, axis=-1)}


def make_states_waveform(polarities, duration=20):
    """Return a `TW` of one cycle and the end command, as (row, level and duration, channel)."""
    cycles = [
        [[0, 5], [polarity, duration], [0, 10], [-polarity, duration], [30, 0]]
        for polarity in polarities
    ]
    return {"type": "states", "States": np.array(cycles, float).transpose(1, 2, 0).squeeze()}


def append_control(variables, command, argument, condition="counter1"):
    """Append a `SeqControl` and an event that only executes it."""
    variables["SeqControl"] = [
        {"condition": "ignore"} | control for control in variables["SeqControl"]
    ]
    variables["SeqControl"].append(
        {"condition": condition, "command": command, "argument": float(argument)}
    )
    control_number = float(len(variables["SeqControl"]))
    variables["Event"].append(
        {"tx": 0.0, "rcv": 0.0, "seqControl": control_number, "info": command}
    )


@pytest.mark.parametrize("missing_key", [None, "Connector", "ConnectorES"])
def test_channels_come_from_the_table_after_the_adapter(tmp_path, missing_key):
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    if missing_key == "Connector":
        variables["Trans"]["ConnectorES"] = CONNECTOR_CHANNELS + 1.0
    variables["Trans"].pop(missing_key, None)
    assert_workspace_matches(tmp_path, variables, ACQUISITION, FRAME)


def make_multiplexed_workspace():
    """Return a workspace in which six channels receive twelve elements in two acquisitions."""
    variables = build_verasonics_workspace(ACQUISITION, [FRAME])
    is_left = np.arange(N_ELEMENTS) < 6
    masks = np.stack([is_left, ~is_left, is_left | ~is_left], axis=1)
    element_indices = np.arange(N_ELEMENTS)[:, None]
    variables["Trans"]["HVMux"] = {
        "ApertureES": masks * (element_indices + 1.0),
        "Aperture": masks * (element_indices % 6 + 1.0),
    }
    variables["TX"] = [tx | {"aperture": 3.0} for tx in variables["TX"]]
    variables["Receive"] = [rx | {"aperture": 1.0} for rx in variables["Receive"]]
    duplicate_events(variables, aperture=2.0)
    for receive in variables["Receive"][3:]:
        receive |= {key: receive[key] + 1536 for key in ("startSample", "endSample")}
    variables["RcvData"][0, 0] = np.r_[FRAME[..., :6], FRAME[..., 6:]].reshape(-1, 6)
    return variables


def test_multiplexer_channels_come_from_the_table_after_the_adapter(tmp_path):
    assert_workspace_matches(tmp_path, make_multiplexed_workspace(), ACQUISITION, FRAME)


def test_elements_summed_into_one_channel_are_rejected():
    variables = make_multiplexed_workspace()
    variables["Receive"][1]["aperture"] = 3.0
    with pytest.raises(InputError, match=r"Receive\(2\) sums 2 elements into channel 1"):
        from_verasonics(variables)


@parametrize_mat_versions
@pytest.mark.parametrize("make_waveform", [make_parametric_waveform, make_states_waveform])
def test_per_element_polarity_becomes_apodization(tmp_path, save_workspace, make_waveform):
    frame = simulate_adc_counts(CODED_ACQUISITION)
    variables = set_waveforms(
        build_verasonics_workspace(ACQUISITION, [frame]), map(make_waveform, CODES)
    )
    assert_workspace_matches(tmp_path, variables, CODED_ACQUISITION, frame, save_workspace)


def test_inverted_states_invert_the_whole_transmit():
    waveforms = (make_states_waveform([polarity]) for polarity in (1, -1, 1))
    variables = set_waveforms(build_verasonics_workspace(ACQUISITION, [FRAME]), waveforms)
    setup = from_verasonics(variables)
    assert np.array_equal(setup.acquisition.apodization, np.outer([1, -1, 1], np.ones(N_ELEMENTS)))


def test_duty_cycles_scale_the_apodization():
    duty_cycles = np.resize([1, 1 / 3, 0], N_ELEMENTS)
    waveforms = (
        make_parametric_waveform(1, duty_cycles),
        make_parametric_waveform(-1, 1 / 3),
        make_parametric_waveform(1, 1),
    )
    variables = set_waveforms(build_verasonics_workspace(ACQUISITION, [FRAME]), waveforms)
    setup = from_verasonics(variables)
    expected = [np.resize(row, N_ELEMENTS) for row in ([1, 0.5, 0], [-0.5], [1])]
    np.testing.assert_allclose(setup.acquisition.apodization, expected)


def test_different_waveforms_within_a_transmit_are_rejected():
    waveform = make_parametric_waveform(1, frequencies_mhz=np.resize([4.0, 5.0], N_ELEMENTS))
    variables = set_waveforms(build_verasonics_workspace(ACQUISITION, [FRAME]), 3 * [waveform])
    with pytest.raises(InputError, match=r"TW\(1\).Parameters gives the elements of TX\(1\)"):
        from_verasonics(variables)


def test_different_states_between_transmits_are_tracks():
    waveforms = (make_states_waveform([1], duration) for duration in (20, 30, 20))
    variables = set_waveforms(build_verasonics_workspace(ACQUISITION, [FRAME]), waveforms)
    assert from_verasonics(variables, "buffer_1_1").acquisition.n_transmits == 2


def make_oversampled_workspace(mode="NS200BW"):
    """Return the variables, acquisition and frame of a workspace with eight samples per period.

    `demodFrequency` has the value with which the vendor's software overwrites it.
    """
    acquisition = replace(CODED_ACQUISITION, sampling_frequency_hz=32e6, n_samples=1024)
    frame = simulate_adc_counts(acquisition)
    variables = build_verasonics_workspace(acquisition, [frame], mode=mode)
    for receive in variables["Receive"]:
        receive |= {"decimSampleRate": 32.0, "demodFrequency": 8.0, "quadDecim": 1.0}
    return variables, acquisition, frame


@pytest.mark.parametrize("mode", ["NS200BW", "custom"])
def test_eight_samples_a_period_are_not_a_harmonic(tmp_path, mode):
    assert_workspace_matches(tmp_path, *make_oversampled_workspace(mode))


@pytest.mark.parametrize(
    ("trans_overrides", "passband_mhz", "expected_hz"),
    [
        ({}, (3.5, 12), 4e6),
        ({}, (6.5, 10), 8e6),
        ({"Bandwidth": np.array([4, 9.0])}, None, 8e6),
        ({"frequency": 8.0}, None, 8e6),
        ({"frequency": 8.0, "Bandwidth": np.array([2.5, 5.5])}, None, 4e6),
    ],
)
def test_harmonic_detection_requires_suppressed_fundamental(
    trans_overrides, passband_mhz, expected_hz
):
    variables, _, _ = make_oversampled_workspace()
    variables["Trans"] |= trans_overrides
    if passband_mhz:
        taps = scipy.signal.firwin(41, passband_mhz, pass_zero=False, fs=32)[:21]
        variables["Receive"] = [rx | {"InputFilter": taps} for rx in variables["Receive"]]
    acquisition = from_verasonics(variables).acquisition
    assert acquisition.demodulation_frequency_hz == expected_hz
    expected_apodization = CODES if expected_hz == 4e6 else abs(CODES)
    assert np.array_equal(acquisition.apodization, expected_apodization)


def test_oversampled_pulse_inversion_is_a_harmonic():
    variables, _, _ = make_oversampled_workspace()
    duplicate_events(variables, lambda tx: tx | {"Apod": -tx["Apod"]}, mode=1.0)
    setup = from_verasonics(variables)
    assert setup.acquisition.demodulation_frequency_hz == 8e6
    assert (setup.acquisition.apodization == 1).all()
    assert (setup.layout.gains == 2).all()


@pytest.mark.parametrize("has_quad_decim", [True, False], ids=["Vantage", "NXT"])
@pytest.mark.parametrize(("mode", "step"), [("BS100BW", 4), ("BS50BW", 8)])
def test_q_is_interpolated_to_the_time_of_i(tmp_path, mode, step, has_quad_decim):
    """The scanner filters RF at four samples a period, and keeps two in every `step`."""
    taps = scipy.signal.firwin(121, 4 + np.array([-6, 6]) / step, pass_zero=False, fs=16)
    filtered = scipy.signal.convolve(FRAME, taps[None, :, None], "same")
    analytic = scipy.signal.hilbert(filtered, axis=1)
    stored = np.stack([analytic.real[:, ::step], -analytic.real[:, 1::step]], axis=-1).round()
    expected = analytic[:, ::step]
    acquisition = replace(
        make_scanner_acquisition("iq"), n_samples=512 // step, sampling_frequency_hz=16e6 / step
    )
    variables = build_verasonics_workspace(acquisition, [stored], mode=mode)
    if not has_quad_decim:
        for receive in variables["Receive"]:
            del receive["quadDecim"]
    recording, (frame,) = read_workspace_recording(tmp_path, variables)
    assert_acquisitions_equal(recording.acquisition, acquisition)
    assert compute_error_db(stored @ [1, 1j], expected) > -25
    assert compute_error_db(frame, expected) < -45
    setup = from_verasonics(variables)
    actual = recover_frame(setup.acquisition, variables["RcvData"][0, 0], setup.layout)
    assert compute_error_db(actual, recover_frame(acquisition, expected)) < -45


def test_interpolation_of_q_preserves_a_constant_offset(tmp_path):
    acquisition = make_scanner_acquisition("iq")
    counts = simulate_adc_counts(acquisition)

    def read_with_offset(offset_counts):
        variables = build_verasonics_workspace(
            acquisition, [counts + offset_counts], mode="BS100BW"
        )
        _, frames = read_workspace_recording(tmp_path, variables)
        return frames[0]

    expected = read_with_offset(0)
    actual = read_with_offset(500) - (500 + 500j)
    assert compute_error_db(actual, expected) < -100


def make_accumulating_workspace(frame):
    """Return a workspace with each transmit once, and the events that would accumulate them."""
    variables = duplicate_events(build_verasonics_workspace(ACQUISITION, [frame]), mode=1.0)
    accumulating_events = variables["Event"][1::2]
    variables["Event"] = variables["Event"][::2]
    return variables, accumulating_events


@pytest.mark.parametrize("loop_count", [0, 1, 2, 6])
@pytest.mark.parametrize("is_pretest_loop", [True, False])
def test_loops_set_the_number_of_accumulations(tmp_path, loop_count, is_pretest_loop):
    total_count = 1 + loop_count + (not is_pretest_loop)
    variables, accumulating_events = make_accumulating_workspace(total_count * FRAME)
    append_control(variables, "loopCnt", loop_count)
    if is_pretest_loop:
        append_control(variables, "jump", 9)
    variables["Event"] += accumulating_events
    append_control(variables, "loopTst", 5 + is_pretest_loop)
    append_control(variables, "jump", 1)
    assert_workspace_matches(tmp_path, variables, ACQUISITION, FRAME)
    assert from_verasonics(variables).frame_period_s == pytest.approx(total_count * 6e-4)


def test_nested_loops_multiply_and_call_subroutines():
    variables, accumulating_events = make_accumulating_workspace(FRAME)
    append_control(variables, "loopCnt", 9999)
    append_control(variables, "loopCnt", 4999, "counter2")
    append_control(variables, "call", 10)
    append_control(variables, "loopTst", 6, "counter2")
    append_control(variables, "loopTst", 5)
    append_control(variables, "stop", 0)
    variables["Event"] += accumulating_events
    append_control(variables, "rtn", 0)
    assert (from_verasonics(variables).layout.gains == 1 + 10000 * 5000).all()


def test_loop_that_overwrites_its_rows_does_not_accumulate():
    variables, accumulating_events = make_accumulating_workspace(FRAME)
    events = variables["Event"] + accumulating_events
    variables["Event"] = []
    append_control(variables, "loopCnt", 10**6)
    variables["Event"] += events
    append_control(variables, "loopTst", 2)
    assert (from_verasonics(variables).layout.gains == 2).all()


@pytest.mark.parametrize(("start_event", "polarity"), [(1.0, 1), (5.0, -1)])
def test_start_event_selects_among_routines_with_same_rows(start_event, polarity):
    variables = duplicate_events(
        build_verasonics_workspace(ACQUISITION, [FRAME]), lambda tx: tx | {"Apod": -tx["Apod"]}
    )
    routines = variables["Event"][::2], variables["Event"][1::2]
    variables["Event"] = []
    for first_number, events in zip((1, 5), routines, strict=True):
        variables["Event"] += events
        append_control(variables, "jump", first_number)
    variables["Resource"]["Parameters"]["startEvent"] = start_event
    assert (from_verasonics(variables).acquisition.apodization == polarity).all()


@pytest.mark.parametrize(
    ("command", "argument", "expected_message"),
    [("loopTst", 99, "argument is 99, but Event has 4"), ("call", 1, "do not terminate")],
)
def test_malformed_control_flow_is_rejected(command, argument, expected_message):
    variables, _ = make_accumulating_workspace(FRAME)
    append_control(variables, command, argument)
    with pytest.raises(InputError, match=expected_message):
        from_verasonics(variables)


@pytest.mark.parametrize(
    ("name", "reference_name"),
    [
        ("adapter", "adapter"),
        ("adapter_mux", "adapter"),
        ("adapter_speckle", "adapter_speckle"),
        ("oversampled_diverging", "oversampled_diverging"),
        ("oversampled_hadamard", "oversampled_hadamard"),
        ("row_polarity", "row_polarity"),
    ],
)
def test_sample_workspace_matches_reference_workspace(
    run_cli, draw_image, tmp_path, name, reference_name
):
    paths = [
        get_sample_path(f"verasonics/{stem}.mat") for stem in (name, f"{reference_name}_right")
    ]
    output_paths = [tmp_path / "actual.hdf5", tmp_path / "expected.hdf5"]
    scanner_frames = []
    for path, output_path in zip(paths, output_paths, strict=True):
        assert run_cli("recover", path, "-o", output_path, "--method", "tikhonov") == 0
        variables = loadmat(path, simplify_cells=True)
        setup = from_verasonics(variables)
        scanner_frames.append(recover_frame(setup.acquisition, variables["RcvData"], setup.layout))
    assert compute_error_db(*map(read_frame, output_paths)) < -100
    assert compute_error_db(*scanner_frames) < -100
    images_db = [draw_image(path)[2] for path in paths]
    assert compute_error_db(*images_db) < -100


def test_sample_quadrature_workspace_matches_rf_workspace():
    with open_recording(get_sample_path("verasonics/quadrature.mat")) as recording:
        actual = recording.read_raw_frame(0)
    with open_recording(get_sample_path("verasonics/adapter_right.mat")) as recording:
        expected = scipy.signal.hilbert(recording.read_raw_frame(0).numpy(), axis=1)[:, ::4]
    assert compute_error_db(actual, expected) < -28
