"""Coded excitations are compressed on reading, so their images match those of a short pulse."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.signal import chirp, fftconvolve
from scipy.signal.windows import tukey

from dbrefocus import Beamformer, ImageGrid
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.io.pulse_compression import PulseCompressor
from dbrefocus.simulation.simulator import simulate
from tests.files import build_scan_parameters
from tests.support import make_probe, make_small_wire_scene

WAVEFORM_RATE_HZ = 250e6
WAVEFORM_TIMES_S = np.arange(2000) / WAVEFORM_RATE_HZ
CARRIER = np.sin(2 * np.pi * 4e6 * WAVEFORM_TIMES_S)
CHIRP = chirp(WAVEFORM_TIMES_S, f0=1.5e6, t1=8e-6, f1=6.5e6) * tukey(2000, 0.1)
BARKER_13_CODE = [1, 1, 1, 1, 1, -1, -1, 1, 1, -1, 1, -1, 1]
SAMPLES_PER_CHIP = 62
BARKER_WAVEFORM = np.repeat(BARKER_13_CODE, SAMPLES_PER_CHIP) * CARRIER[: 13 * SAMPLES_PER_CHIP]


def save_npz(path, acquisition, frame, **extra_parameters):
    """Write `frame` with the minimal scan parameters and `extra_parameters`; return `path`."""
    keys = "sampling_frequency", "demodulation_frequency", "t0_delays", "tx_apodizations"
    all_parameters = build_scan_parameters(acquisition)
    parameters = {key: all_parameters[key] for key in keys} | extra_parameters
    np.savez(path, raw_data=frame, probe_geometry=acquisition.element_positions_m, **parameters)
    return path


def simulate_coded_frame(acquisition, waveform):
    """Convolve echoes with `waveform` at 250 MHz, and then sample them as `acquisition` does."""
    oversampled_acquisition = replace(
        acquisition, is_iq=False, sampling_frequency_hz=WAVEFORM_RATE_HZ, n_samples=12500
    )
    rf = simulate(make_small_wire_scene(), oversampled_acquisition).double().numpy()
    coded_rf = fftconvolve(rf, waveform[None, :, None], axes=1)
    fft_length = 15000
    spectrum = np.fft.rfft(coded_rf, fft_length, axis=1)
    frequencies_hz = np.fft.rfftfreq(fft_length, 1 / WAVEFORM_RATE_HZ)

    is_bandpass_sampled = acquisition.n_samples == 256
    half_bandwidth_hz = 1.3e6 if is_bandpass_sampled else 2e6
    band_mask = np.abs(frequencies_hz - 4e6) < half_bandwidth_hz
    times_s = np.arange(acquisition.n_samples)[:, None] / acquisition.sampling_frequency_hz
    output_frequencies_hz = frequencies_hz[band_mask] - 4e6 * acquisition.is_iq
    analytic = np.exp(2j * np.pi * times_s * output_frequencies_hz) @ spectrum[:, band_mask]
    return analytic.astype(np.complex64) if acquisition.is_iq else analytic.real.astype(np.float32)


@pytest.mark.parametrize(
    ("kind", "waveform", "waveform_key", "extra_parameters", "suffix"),
    [
        ("rf", CHIRP, "waveforms_two_way", {}, ".hdf5"),
        ("iq", CHIRP[::-1], "waveforms_two_way", {"t_peak": 3e-6}, ".mat"),
        ("bandpass", CHIRP, "waveforms_two_way", {}, ".uff"),
        ("iq", BARKER_WAVEFORM, "waveforms_one_way", {}, ".hdf5"),
    ],
)
def test_coded_excitation_is_compressed_once(
    run_cli, tmp_path, kind, waveform, waveform_key, extra_parameters, suffix
):
    acquisition = with_sequence(make_probe(4, kind), "hadamard", 4)
    grid = ImageGrid(np.linspace(-0.012, 0.012, 25), np.linspace(0.006, 0.03, 200))
    expected = Beamformer(acquisition, grid)(simulate(make_small_wire_scene(), acquisition))
    parameters = extra_parameters | {waveform_key: np.tile(waveform, (4, 1))}
    frame = simulate_coded_frame(acquisition, waveform)
    input_path = save_npz(tmp_path / "in.npz", acquisition, frame, **parameters)
    output_path = tmp_path / f"out{suffix}"

    assert run_cli("recover", input_path, "-o", output_path, "--method", "tsvd") == 0
    for path in (input_path, output_path):
        with open_recording(path) as recording:
            assert recording.is_compressed == (path == input_path)
            actual = Beamformer(recording.acquisition, grid)(recording.frame(0))
        assert correlation(actual, expected) > 0.98


def test_second_harmonic_of_chirp_is_compressed():
    probe = make_probe(4, "rf")
    times_s = np.arange(769) / 16e6 - 20e-6  # relative to the start of the echo
    fundamental = chirp(WAVEFORM_TIMES_S, f0=1.4e6, t1=8e-6, f1=2.6e6) * tukey(2000, 0.1)
    harmonic_echo = chirp(times_s, f0=2.8e6, t1=8e-6, f1=5.2e6) * (np.abs(times_s - 4e-6) < 4e-6)
    frame = torch.from_numpy(harmonic_echo).float()[:, None].expand(probe.frame_shape)

    compressor = PulseCompressor.from_waveform(fundamental)
    energy = compressor.compress_frame(probe, frame, is_harmonic=True)[0, :, 0].square()
    is_near_peak = np.abs(times_s - compressor.peak_s) < 0.5e-6
    assert energy[is_near_peak].sum() > 0.9 * energy.sum()


@pytest.mark.parametrize(
    "envelope",
    [
        *(cycle_count / 4e6 > WAVEFORM_TIMES_S for cycle_count in (1, 2, 8, 24)),
        *(np.exp(-WAVEFORM_TIMES_S / decay_s) for decay_s in (1e-7, 1e-6)),
        WAVEFORM_TIMES_S**2 * np.exp(-WAVEFORM_TIMES_S / 2e-7),
        np.hanning(2000),
        0 * WAVEFORM_TIMES_S,
    ],
)
def test_uncoded_pulse_is_not_compressed(envelope):
    assert PulseCompressor.from_waveform(envelope * CARRIER) is None
