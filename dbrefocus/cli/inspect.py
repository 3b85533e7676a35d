"""`dbrefocus inspect`: print a file's acquisition parameters and the statistics of one frame."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dbrefocus.cli.options import Frame, Source, Track
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import check_axes, is_matrix_array
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing.artefacts import detect_zero_traces
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.noise import divide_by_scale, estimate_snr_db
from dbrefocus.engine.preprocessing.pulse import PulseEstimator
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.io.formats import list_track_labels, open_recording
from dbrefocus.io.recording import Recording
from dbrefocus.kernels import select_kernels

#: Singular values below this level, relative to the largest, do not count towards the rank.
_RANK_THRESHOLD_DB = -40
_MAX_REPORTED_SNR_DB = 80
_MIN_REPORTED_INTERFERENCE_FRACTION = 0.005


def inspect(source: Source, track: Track = None, frame: Frame = 0) -> None:
    track_labels = list_track_labels(source) if track is None else [track]
    for track_index, label in enumerate(track_labels):
        properties = inspect_file(source, label, frame)
        if track_index > 0:
            print()
        for name, value in properties.items():
            print(f"{name:<20}{value if value.isprintable() else repr(value)}")


def inspect_file(path: Path, track: str | None, frame_index: int) -> dict[str, str]:
    """Return the track's acquisition parameters and one frame's statistics, as labelled text."""
    with open_recording(path, track=track) as recording:
        check_axes(recording.acquisition)
        return _describe_acquisition(recording) | _describe_frame(recording, frame_index)


def _describe_acquisition(recording: Recording) -> dict[str, str]:
    acquisition = recording.acquisition
    source = recording.source
    period_s = recording.frame_period_s
    frame_rate = f" at {1 / period_s:.3g} a second" if period_s else ""
    active_delays_s = acquisition.delays_s[acquisition.apodization != 0]
    delay_range = _format_range_us(active_delays_s)
    sampling = _describe_sampling(acquisition)
    geometry = _describe_geometry(acquisition)
    gain = recording.compute_multistatic_gain()
    return {
        "format": source.format,
        **({"track": source.track} if source.track else {}),
        "frames": f"{recording.n_frames}{frame_rate}",
        "transmits": f"{acquisition.n_transmits}, with delays from {delay_range}",
        "elements": f"{acquisition.n_elements}, {geometry}; {source.shape[3]} receive at a time",
        "samples": f"{acquisition.n_samples} of {source.dtype.name} {sampling}",
        "records start": f"from {_format_range_us(acquisition.start_times_s)}",
        "transmitted at": _format_mhz(recording.center_frequency_hz),
        "echoes expected at": _format_mhz(acquisition.demodulation_frequency_hz),
        "sound speed": f"{acquisition.sound_speed_m_s:.0f} m/s",
        "pulse delay": f"{1e6 * acquisition.pulse_delay_s:.3g} µs, any lens included",
        **({"excitation": "coded, and compressed on reading"} if recording.is_compressed else {}),
        "time gain": f"{20 * math.log10(gain.max() / gain[gain > 0].min()):.0f} dB",
    }


def _describe_geometry(acquisition: Acquisition) -> str:
    x_mm, y_mm, z_mm = 1e3 * np.ptp(acquisition.element_positions_m, axis=0)
    if is_matrix_array(acquisition):
        return f"a matrix of {x_mm:.1f} x {y_mm:.1f} mm"
    return f"curved, {x_mm:.1f} mm wide" if z_mm > 0.01 * x_mm else f"{x_mm:.1f} mm wide"


def _describe_sampling(acquisition: Acquisition) -> str:
    rate_hz = acquisition.sampling_frequency_hz
    if acquisition.is_iq:
        kind = "IQ"
    elif 2 * acquisition.demodulation_frequency_hz > rate_hz:
        kind = "bandpass-sampled RF"
    else:
        kind = "RF"
    return f"{kind} at {_format_mhz(rate_hz)}"


def _describe_frame(recording: Recording, frame_index: int) -> dict[str, str]:
    acquisition = recording.acquisition
    frame = recording.frame(frame_index)
    encoding = Encoding(acquisition, select_kernels("cpu"))
    if frame.any():
        centre_hz, properties = _measure_signal(encoding, frame)
    else:
        centre_hz = acquisition.demodulation_frequency_hz
        properties = {"band": f"none: frame {frame_index} is silent"}
    rank = _compute_encoding_rank(encoding, centre_hz)
    centre_text = _format_mhz(centre_hz)
    properties["rank"] = (
        f"{rank} of {acquisition.n_elements} at {centre_text}, to {_RANK_THRESHOLD_DB} dB"
    )
    return properties


def _measure_signal(encoding: Encoding, frame: Tensor) -> tuple[float, dict[str, str]]:
    """Return a non-zero frame's centre frequency in Hz, and its band, SNR and artefacts as text."""
    measurement = Measurement.from_frame(encoding, frame)
    pulse_estimator = PulseEstimator(encoding.fourier, encoding.kernels)
    band = pulse_estimator.build_band(
        pulse_estimator(measurement.frame, measurement.noise_variance)
    )
    passband_hz = band.frequencies_hz[band.pulse_spectrum >= 0.5].abs()
    centre_hz = abs(band.centre_hz)
    snr_db = estimate_snr_db(encoding, measurement.frame)
    clipped_fraction = float(measurement.clipping_sign.any(dim=3).float().mean())
    zero_trace_count = int(detect_zero_traces(frame).sum())
    raw_energy = compute_power(divide_by_scale(frame, measurement.noise_estimate.scale)).sum()
    interference_fraction = float(1 - compute_power(measurement.frame).sum() / raw_energy)
    interference = "none"
    if interference_fraction > _MIN_REPORTED_INTERFERENCE_FRACTION:
        interference = f"{interference_fraction:.0%} of the power"
    return centre_hz, {
        "band": f"{_format_mhz(passband_hz.min())} to {_format_mhz(passband_hz.max())} at -6 dB, "
        f"centred on {_format_mhz(centre_hz)}",
        "SNR": f"about {snr_db:.0f} dB" if snr_db < _MAX_REPORTED_SNR_DB else "no noise seen",
        "clipped": f"{100 * clipped_fraction:.3g}% of the samples"
        if clipped_fraction
        else "no samples",
        "blank": f"{zero_trace_count} of {len(frame) * frame.shape[2]} traces",
        "offsets and tones": interference,
    }


def _compute_encoding_rank(encoding: Encoding, frequency_hz: float) -> int:
    matrix = encoding.compute_matrix(torch.tensor([frequency_hz]).double())[0]
    singular_values = torch.linalg.svdvals(matrix)
    return int((singular_values > 10 ** (_RANK_THRESHOLD_DB / 20) * singular_values[0]).sum())


def _format_mhz(frequency_hz: float | Tensor) -> str:
    return f"{float(frequency_hz) / 1e6:.4g} MHz"


def _format_range_us(times_s: np.ndarray) -> str:
    # Adding 0 converts -0.0 to 0.0.
    return f"{1e6 * times_s.min() + 0:.3g} to {1e6 * times_s.max() + 0:.3g} µs"
