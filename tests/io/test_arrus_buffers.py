"""Raw ARRUS buffers and their metadata as the input of a `Scanner`."""

import numpy as np
import pytest
import torch

from dbrefocus import InputError, from_arrus
from tests.io.test_verasonics import assert_acquisitions_equal
from tests.realtime.support import create_linear_scanner
from tests.scanners import (
    build_arrus_buffer_and_metadata,
    make_scanner_acquisition,
    simulate_adc_counts,
)
from tests.support import compute_error_db


@pytest.mark.parametrize("kind", ["rf", "iq"])
def test_scanner_reorders_arrus_buffer(kind):
    acquisition = make_scanner_acquisition(kind)
    frame = simulate_adc_counts(acquisition)
    frame[:, 0] = 0  # ARRUS overwrites the first sample with counters
    buffer, metadata = build_arrus_buffer_and_metadata(acquisition, [frame, 2 * frame])

    setup = from_arrus([metadata])
    assert_acquisitions_equal(setup.acquisition, acquisition)
    assert (setup.frame_period_s, setup.layout.n_parts, setup.time_gain) == (0.05, 2, None)

    expected = create_linear_scanner(acquisition).process(frame).mean
    with create_linear_scanner(setup.acquisition, layout=setup.layout) as scanner:
        scanner.push(buffer, part=1)
        assert compute_error_db(scanner.pull(timeout_s=60).mean, 2 * expected) < -100
        assert "rows" in scanner.process(buffer[:100]).error
        assert "part 2" in scanner.process(buffer, part=2).error
        assert "(row, channel)" in scanner.process(frame).error
        assert compute_error_db(scanner.process(torch.from_numpy(buffer)).mean, expected) < -100


def test_from_arrus_reads_time_gain_and_pulse_inversion_and_rejects_invalid_input():
    acquisition = make_scanner_acquisition()
    _, metadata = build_arrus_buffer_and_metadata(acquisition, [simulate_adc_counts(acquisition)])
    metadata.context.raw_sequence.tgc_curve = np.arange(20.0)
    metadata.context.raw_sequence.ops[0].tx.excitation.inverse = True

    setup = from_arrus(metadata)
    # The curve starts at tick 359 of the 65 MHz clock, and rises by 1 dB every 153 ticks.
    clock_tick = 65e6 * (acquisition.start_times_s[0] + 300 / 16e6)
    assert 20 * np.log10(setup.time_gain[300]) == pytest.approx((clock_tick - 359) / 153)
    assert (setup.acquisition.apodization == -1).all()

    with pytest.raises(InputError, match="not ARRUS's metadata"):
        from_arrus(metadata.context)
    with pytest.raises(InputError, match="layout's frames"):
        create_linear_scanner(layout=setup.layout)  # the layout is of another acquisition
