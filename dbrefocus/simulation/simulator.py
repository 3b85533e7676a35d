"""Echoes of point scatterers, summed in the frequency domain.

Nothing here is shared with the operators that the engine inverts: scatterers lie off any grid,
delays are exact, directivity depends on frequency and each transmit is simulated directly.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.simulation.scenes import Array, Scene

#: Scatterers are processed in chunks sorted by range, so that each transform is short.
_SCATTERERS_PER_CHUNK = 1024
_TAIL_SAMPLES = 24  # padding for the ringing of a pulse that is cut off at the Nyquist frequency
_REFERENCE_DISTANCE_M = 1e-3  # at which the spreading loss is 1
_SINC_EPSILON_S = 1e-15  # avoids 0 / 0 in sin(x) / x


@dataclass(frozen=True)
class ElementErrors:
    """Element errors that the acquisition omits. Each is a scalar, or one value per element."""

    delays_s: Array | float = 0.0  # one way, as a layer of fat at the probe's face would add
    transmit_gains: Array | float = 1.0
    receive_gains: Array | float = 1.0


def make_phase_screen(
    n_elements: int, rms_s: float, seed: int, correlation_length_elements: float = 4.0
) -> ElementErrors:
    """Return zero-mean random delays of `rms_s`, correlated over `correlation_length_elements`."""
    indices = np.arange(n_elements)
    separations = np.subtract.outer(indices, indices) / correlation_length_elements
    delays = np.exp(-2 * separations**2) @ np.random.default_rng(seed).standard_normal(n_elements)
    return ElementErrors(rms_s * (delays - delays.mean()) / delays.std())


@use_default_torch_modes()
def simulate(
    scene: Scene,
    acquisition: Acquisition,
    center_frequency_hz: float | None = None,
    pulse_cycles: float = 4.0,
    scatter_exponent: float = 2.0,
    progress: ProgressCallback = ignore_progress,
    flaws: ElementErrors | None = None,
    device: torch.device | str = "cpu",
) -> Tensor:
    """Return one noiseless frame (transmit, sample, receiver) of `scene`, on the CPU.

    The model is that of `zea.simulator`: single scattering, 1 mm / distance spreading each way,
    sinc directivity of square elements, and a Hann-windowed tone burst that peaks
    `acquisition.pulse_delay_s` after the element transmits.

    Args:
        center_frequency_hz: The burst's frequency. The default is the demodulation frequency.
        pulse_cycles: The burst's length.
        scatter_exponent: The scattered amplitude grows as frequency to this power.
        flaws: Delay and gain errors of the elements.
        device: Where the sums over scatterers run.
    """
    rate_hz = acquisition.sampling_frequency_hz
    center_frequency_hz = center_frequency_hz or acquisition.demodulation_frequency_hz
    errors = flaws or ElementErrors()
    ones = np.ones(acquisition.n_elements)
    elements_m = torch.from_numpy(acquisition.element_positions_m)
    element_delays_s = torch.from_numpy(ones * errors.delays_s)
    lags_s = torch.from_numpy(acquisition.delays_s - acquisition.start_times_s[:, None])
    lags_s += acquisition.pulse_delay_s
    apodization = torch.from_numpy(acquisition.apodization * errors.transmit_gains)
    tilts_rad = _compute_tilts_rad(acquisition)
    positions_m = torch.as_tensor(scene.positions_m)
    amplitudes = torch.as_tensor(scene.amplitudes)
    tail_s = _TAIL_SAMPLES / rate_hz + pulse_cycles / center_frequency_hz / 2
    frame = torch.zeros(acquisition.frame_shape, dtype=torch.cfloat)

    ranges_m = (positions_m - elements_m.mean(dim=0)).norm(dim=1)
    chunks = ranges_m.argsort().split(_SCATTERERS_PER_CHUNK)
    for chunk_index, chunk in enumerate(chunks):
        progress(chunk_index / len(chunks))
        offsets_m = positions_m[chunk] - elements_m[:, None]  # (element, scatterer, xyz)
        distance_m = offsets_m.norm(dim=2)
        one_way_s = distance_m / acquisition.sound_speed_m_s + element_delays_s[:, None]

        # The window of `length` samples from `start` holds all echoes of this chunk.
        nearest_s, farthest_s = map(float, one_way_s.aminmax())
        start = math.floor((2 * nearest_s + lags_s.min() - tail_s) * rate_hz)
        length = math.ceil((2 * farthest_s + lags_s.max() + tail_s) * rate_hz) - start
        first_recorded = max(start, 0)
        stop = min(start + length, acquisition.n_samples)
        if stop <= first_recorded:
            continue
        sample_indices = torch.arange(first_recorded, stop)

        frequencies_hz = _compute_frequencies_hz(acquisition, length)
        gain = _compute_burst_spectrum(frequencies_hz, center_frequency_hz, pulse_cycles) * rate_hz
        gain *= (frequencies_hz / center_frequency_hz) ** scatter_exponent
        sinc_slopes_s = _compute_sinc_slopes_s(acquisition, offsets_m, tilts_rad)
        transmit_delays_s = lags_s + 2 * nearest_s - start / rate_hz
        spreading = _REFERENCE_DISTANCE_M / distance_m.clamp(min=_REFERENCE_DISTANCE_M)
        sweep_phasors = partial(_sweep_phasors, frequencies_hz.tolist(), rate_hz / length, device)
        sweeps = zip(
            sweep_phasors(-2 * math.pi * transmit_delays_s, apodization),
            sweep_phasors(-2 * math.pi * (one_way_s - nearest_s), spreading),
            sweep_phasors(sinc_slopes_s, 1 / sinc_slopes_s),
            frequencies_hz.tolist(),
            strict=True,
        )
        chunk_amplitudes = amplitudes[chunk].to(device, torch.float32)
        spectra = []
        for encoding, one_way, (_, sines), frequency_hz in sweeps:
            for sine in sines:  # in azimuth and elevation; sine / frequency is the directivity
                one_way = one_way * (sine / frequency_hz)
            spectra.append(_sum_echoes(torch.complex(*encoding), one_way, chunk_amplitudes))

        # Twice the positive frequencies make the analytic signal, whose real part is the RF.
        time_s = (sample_indices - start).double() / rate_hz
        synthesis = 2 / length * gain * torch.exp(2j * math.pi * time_s[:, None] * frequencies_hz)
        if acquisition.is_iq:
            phase_step = -2j * math.pi * acquisition.demodulation_frequency_hz / rate_hz
            synthesis *= torch.exp(phase_step * sample_indices.double())[:, None]
        echoes = synthesis.to(torch.cfloat) @ torch.stack(spectra, dim=1).cpu()
        frame.narrow(1, first_recorded, len(sample_indices)).add_(echoes)
    frame *= torch.from_numpy(ones * errors.receive_gains).float()
    if acquisition.listening is not None:
        frame *= torch.from_numpy(acquisition.listening)[:, None]
    return frame if acquisition.is_iq else frame.real.contiguous()


def simulate_truth_and_frame(
    scene: Scene, acquisition: Acquisition, progress: ProgressCallback = ignore_progress
) -> tuple[Tensor, Tensor]:
    """Return the multistatic truth and `acquisition`'s frame, for the cost of the truth alone."""
    multistatic = acquisition.to_multistatic()
    combined = replace(
        multistatic,
        delays_s=np.concatenate([multistatic.delays_s, acquisition.delays_s]),
        apodization=np.concatenate([multistatic.apodization, acquisition.apodization]),
        start_times_s=np.concatenate([multistatic.start_times_s, acquisition.start_times_s]),
    )
    transmits = simulate(scene, combined, progress=progress)
    truth, frame = transmits.tensor_split([multistatic.n_transmits])
    frame = frame[:, : acquisition.n_samples]
    if acquisition.listening is None:
        return truth, frame
    return truth, frame * torch.from_numpy(acquisition.listening)[:, None]


def _compute_sinc_slopes_s(
    acquisition: Acquisition, offsets_m: Tensor, tilts_rad: Tensor
) -> Tensor:
    """Return s (axis, element, scatterer), where the directivity along an axis is sin(sf) / sf."""
    angles_rad = torch.atan2(offsets_m[..., :2], offsets_m[..., 2:]).movedim(2, 0)
    angles_rad[0] -= tilts_rad[:, None]
    widths_s = acquisition.effective_width_m / acquisition.sound_speed_m_s * angles_rad.sin()
    widths_s = widths_s[widths_s.flatten(1).any(dim=1)]  # in-plane scenes have no elevation
    return math.pi * (widths_s.abs() + _SINC_EPSILON_S)


def _sweep_phasors(
    frequencies_hz: list[float],
    step_hz: float,
    device: torch.device | str,
    rad_per_hz: Tensor,
    amplitude: Tensor,
) -> Iterator[Tensor]:
    """Yield the stacked real and imaginary parts of amplitude·exp(i·rad_per_hz·f) for each f.

    Each is the previous one rotated by `step_hz`, which is cheaper than a sine and a cosine.
    """
    first_rad = rad_per_hz * frequencies_hz[0]
    step_rad = rad_per_hz * step_hz
    phasors = (amplitude * torch.stack([first_rad.cos(), first_rad.sin()])).to(
        device, torch.float32
    )
    cosine = step_rad.cos().to(device, torch.float32)
    sine = step_rad.sin().to(device, torch.float32)
    for _ in frequencies_hz:
        yield phasors
        real, imag = phasors
        phasors = phasors * cosine
        phasors[0].addcmul_(imag, sine, value=-1)
        phasors[1].addcmul_(real, sine)


def _sum_echoes(encoding: Tensor, one_way: Tensor, amplitudes: Tensor) -> Tensor:
    """Return (transmit, receiver) at one frequency, by real matrix products, which are faster.

    `encoding` is complex (transmit, element). `one_way` is the response (2, element, scatterer),
    as real and imaginary parts.
    """
    paths = one_way.flatten(0, 1)
    if 3 * len(encoding) > len(paths):  # all element pairs cost less than all transmit fields
        real, imag = one_way
        cross = (real * amplitudes) @ imag.T
        multistatic_real = ((real + imag) * amplitudes) @ (real - imag).T + cross - cross.T
        return encoding @ torch.complex(multistatic_real, cross + cross.T)
    mixing = torch.cat([encoding, 1j * encoding], dim=1)
    fields = torch.cat([mixing.real, mixing.imag]) @ paths
    real_field_sums, imag_field_sums = (fields.mul_(amplitudes) @ paths.T).chunk(2)
    real_real, real_imag = real_field_sums.chunk(2, dim=1)
    imag_real, imag_imag = imag_field_sums.chunk(2, dim=1)
    return torch.complex(real_real - imag_imag, real_imag + imag_real)


def _compute_tilts_rad(acquisition: Acquisition) -> Tensor:
    """Return the tilt of each element, which is parallel to the line through its neighbours."""
    along_x, _, along_z = np.gradient(acquisition.element_positions_m, axis=0).T
    return torch.from_numpy(np.arctan2(-along_z * np.sign(along_x), np.abs(along_x)))


def _compute_frequencies_hz(acquisition: Acquisition, length: int) -> Tensor:
    """Return the positive bins of a `length`-point transform within the anti-aliasing passband."""
    rate_hz = acquisition.sampling_frequency_hz
    carrier_hz = acquisition.demodulation_frequency_hz
    if acquisition.is_iq:
        low_hz = carrier_hz - rate_hz / 2
        bin_count = length
    else:
        low_hz = int(2 * carrier_hz / rate_hz) * rate_hz / 2  # the start of the Nyquist zone
        bin_count = (length + 1) // 2
    frequencies_hz = low_hz + torch.arange(bin_count, dtype=torch.float64) * rate_hz / length
    return frequencies_hz[frequencies_hz > 0]


def _compute_burst_spectrum(
    frequencies_hz: Tensor, center_frequency_hz: float, cycles: float
) -> Tensor:
    """Return the Fourier transform, in seconds, of a Hann-windowed cosine that peaks at one."""
    duration_s = cycles / center_frequency_hz
    x = torch.stack([frequencies_hz - center_frequency_hz, frequencies_hz + center_frequency_hz])
    x = x * duration_s
    return duration_s / 8 * (2 * x.sinc() + (x - 1).sinc() + (x + 1).sinc()).sum(dim=0)
