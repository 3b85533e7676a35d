"""Model-free tests of a frame's content. Each returns a boolean scalar on the frame's device."""

from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.noise import NoiseEvidence
from dbrefocus.engine.tensors.smoothing import compute_power

#: A probe in air rings near its face. This fraction of the time since firing is ignored.
_RING_DOWN_FRACTION = 0.25
_KURTOSIS_TRANSMIT_COUNT = 4
#: The kurtosis of Gaussian noise is 2 as IQ and 3 as RF; 50 spikes in a frame give 40 or more.
_MAX_NOISE_KURTOSIS = 6.0
_POWER_FLOOR = 1e-8  # for a frame of about unit power


def detect_contact(acquisition: Acquisition, evidence: NoiseEvidence) -> Tensor:
    """Return whether the frame holds echoes from beyond the probe's ring-down."""
    start_samples = float(acquisition.start_times_s.min()) * acquisition.sampling_frequency_hz
    ring_down_samples = _RING_DOWN_FRACTION * (start_samples + acquisition.n_samples)
    ignored_fraction = max(ring_down_samples - start_samples, 0) / acquisition.n_samples
    return detect_echo(evidence, min(ignored_fraction, 0.5))


def detect_echo(evidence: NoiseEvidence, ignored_fraction: float = 0.0) -> Tensor:
    """Return whether any band rises significantly above the noise and the weakest band.

    The first `ignored_fraction` of the record is left out.
    """
    first_column = round(ignored_fraction * len(evidence.column_noise))
    min_power, peak_power = evidence.spectrogram[:, first_column:].aminmax(dim=0)
    noise_power = min_power.maximum(evidence.column_noise[first_column:])
    return (peak_power > evidence.significant_ratio * noise_power).any()


def detect_spikes(measurement: Measurement) -> Tensor:
    """Return whether the frame is spectrally white, and too impulsive to be noise."""
    transmit_stride = -(-len(measurement.frame) // _KURTOSIS_TRANSMIT_COUNT)
    powers = compute_power(measurement.frame[::transmit_stride])
    powers /= powers.mean(dim=(0, 2), keepdim=True) + _POWER_FLOOR
    squared_trace_power = powers.mean(dim=1).square().sum()
    kurtosis = powers.square().mean(dim=1).sum() / (squared_trace_power + _POWER_FLOOR)
    return (kurtosis > _MAX_NOISE_KURTOSIS) & ~detect_echo(measurement.noise_estimate.evidence)
