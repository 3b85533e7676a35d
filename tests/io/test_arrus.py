"""The time gain, the delays and the speed of sound in ARRUS's metadata."""

from types import SimpleNamespace

import numpy as np
import pytest

from dbrefocus import InputError, from_arrus
from tests.scanners import (
    build_arrus_buffer_and_metadata,
    make_scanner_acquisition,
    simulate_adc_counts,
)

ACQUISITION = make_scanner_acquisition()
FRAME = simulate_adc_counts(ACQUISITION)
TIMES_S = ACQUISITION.start_times_s[0] + np.arange(512) / 16e6
#: The gain is constant at its first value until tick 359 of the 65 MHz clock.
GAIN_TIMES_S = TIMES_S.clip(min=359 / 65e6)


@pytest.fixture
def metadata():
    _, metadata = build_arrus_buffer_and_metadata(ACQUISITION, [FRAME])
    return metadata


def make_tx_rx_sequence(*speeds_m_s):
    """Return a mock `TxRxSequence` with one transmit for each of `speeds_m_s`."""
    transmits = (SimpleNamespace(speed_of_sound=speed_m_s) for speed_m_s in speeds_m_s)
    return SimpleNamespace(ops=[SimpleNamespace(tx=tx) for tx in transmits], tgc_curve=[])


def test_metadata_of_several_sequences_is_rejected(metadata):
    with pytest.raises(InputError, match="a list of 2 items"):
        from_arrus([metadata, metadata])


@pytest.mark.parametrize(
    ("fields", "expected_db"),
    [
        ({"tgc_start": 14, "tgc_slope": 200}, 14 + 200 * 1450 * GAIN_TIMES_S),
        ({"tgc_start": 14, "tgc_slope": 0}, np.full(512, 14)),
        ({"tgc_curve": np.arange(14.0, 20)}, (14 + (65e6 * GAIN_TIMES_S - 359) / 153).clip(max=19)),
        ({"tgc_curve": ([0, 1e-4], [14, 54])}, 14 + 4e5 * GAIN_TIMES_S),
    ],
    ids=["linear", "constant", "samples", "times_and_samples"],
)
def test_time_gain_comes_from_the_uploaded_sequence(metadata, fields, expected_db):
    defaults = {"speed_of_sound": 1450, "tgc_start": None, "tgc_slope": None, "tgc_curve": None}
    metadata.context.sequence = SimpleNamespace(**defaults | fields)
    np.testing.assert_allclose(20 * np.log10(from_arrus(metadata).time_gain), expected_db)


def test_pulse_delay_includes_rx_offset_lens_and_matching_layer(metadata):
    metadata.data_description.custom["rx_offset"] = 90e-9
    model = metadata.context.device.probe.model
    model.lens = SimpleNamespace(thickness=1.54e-3, speed_of_sound=1000)  # 0.54 µs more, each way
    model.matching_layer = SimpleNamespace(thickness=0.308e-3, speed_of_sound=3080)  # 0.1 µs less
    expected_s = ACQUISITION.pulse_delay_s + 90e-9 + 2 * (0.54e-6 - 0.1e-6)
    assert from_arrus(metadata).acquisition.pulse_delay_s == pytest.approx(expected_s, abs=1e-12)


@pytest.mark.parametrize(
    ("speeds_m_s", "expected_m_s"),
    [((1450, None, 1450), 1450), ((None, None, None), 1490), ((1450, 1500, 1550), 1490)],
)
def test_sound_speed_comes_from_each_tx_or_the_medium(metadata, speeds_m_s, expected_m_s):
    metadata.context.sequence = make_tx_rx_sequence(*speeds_m_s)
    metadata.context.medium.speed_of_sound = 1490
    assert from_arrus(metadata).acquisition.sound_speed_m_s == expected_m_s


def test_conflicting_sound_speeds_without_a_medium_are_rejected(metadata):
    metadata.context.sequence = make_tx_rx_sequence(1450, 1550)
    metadata.context.medium = None
    with pytest.raises(InputError, match="speed_of_sound ranges from 1450 to 1550"):
        from_arrus(metadata)
