"""Multistatic data from Deepwave's finite-difference solution of the 2D wave equation.

It has multiple scattering, refraction and specular echoes, none of which the engine's model has.
"""

import math

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress
from dbrefocus.errors import InputError
from dbrefocus.simulation.body import GRID_SPACING_M, BodyPhantom

_TIME_STEP_S = 2.3e-8  # within Deepwave's stability limit for `_MAX_SPEED_M_S`
_MAX_SPEED_M_S = 1800.0
_FRACTIONAL_BANDWIDTH = 0.6  # of the echo, at −6 dB
_LEAD_TIME_S = 1e-6  # before the source's peak
_ABSORBER_CELLS = 16
_ELEMENT_CELLS = 3


def simulate_fullwave(
    body: BodyPhantom,
    probe: Acquisition,
    has_reverberation: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> Tensor:
    """Return noiseless IQ data (element, sample, receiver) of `body`, with unit mean magnitude.

    `probe` comes from `make_abdominal_array`. The data have a time gain and no direct wave. With
    `has_reverberation`, the probe's face is a total reflector.
    """
    try:
        import deepwave
    except ModuleNotFoundError as error:
        raise InputError("'deepwave' is missing: install dbrefocus's 'fullwave' extra") from error
    element_count = probe.n_elements
    carrier_hz = probe.demodulation_frequency_hz
    speeds_m_s = torch.from_numpy(body.speeds_m_s).float()
    duration_s = probe.n_samples / probe.sampling_frequency_hz + 3 * _LEAD_TIME_S
    time_s = torch.arange(round(duration_s / _TIME_STEP_S)) * _TIME_STEP_S - _LEAD_TIME_S
    envelope = torch.exp(-((1.6 * carrier_hz * time_s) ** 2))
    source = torch.sin(2 * math.pi * carrier_hz * time_s) * envelope
    transform = _build_spectrum_transform(probe, time_s, source)

    aperture_cells = element_count * _ELEMENT_CELLS
    columns = torch.arange(aperture_cells) + (speeds_m_s.shape[1] - aperture_cells) // 2
    cells = torch.stack([torch.full_like(columns, int(has_reverberation)), columns], dim=1)

    def simulate_spectra(medium_m_s: Tensor, elements: Tensor) -> Tensor:
        """Return (element, frequency, receiver) for a transmit from each of `elements`."""
        traces = deepwave.scalar(
            medium_m_s,
            GRID_SPACING_M,
            _TIME_STEP_S,
            source_amplitudes=source.repeat(len(elements), _ELEMENT_CELLS, 1),
            source_locations=cells.view(element_count, -1, 2)[elements],
            receiver_locations=cells.repeat(len(elements), 1, 1),
            accuracy=8,
            pml_freq=0.8 * carrier_hz,
            max_vel=_MAX_SPEED_M_S,
            pml_width=[0 if has_reverberation else _ABSORBER_CELLS, *[_ABSORBER_CELLS] * 3],
            boundary=["free" if has_reverberation else "pml", *["pml"] * 3],
        ).receiver_amplitudes
        return transform @ traces.unflatten(1, (element_count, -1)).sum(dim=2).mT.to(torch.cfloat)

    # The direct wave depends only on the distance between two elements, so one transmit gives it.
    homogeneous_m_s = torch.full_like(speeds_m_s, float(speeds_m_s[0, 0]))
    direct_wave = simulate_spectra(homogeneous_m_s, torch.tensor([0]))[0]
    spectra = []
    for elements in torch.arange(element_count).split(max(torch.get_num_threads(), 2)):
        progress(int(elements[0]) / element_count)
        separations = (elements[:, None] - torch.arange(element_count)).abs()
        spectra.append(
            simulate_spectra(speeds_m_s, elements) - direct_wave[:, separations].transpose(0, 1)
        )
    data = torch.fft.ifft(torch.cat(spectra), dim=1)[:, : probe.n_samples]
    data *= torch.linspace(0, 1, probe.n_samples).sqrt()[:, None]
    return data * data.abs().mean().reciprocal()


def _build_spectrum_transform(probe: Acquisition, time_s: Tensor, source: Tensor) -> Tensor:
    """Return the matrix (frequency, time step) from a simulated trace to its IQ spectrum.

    It also replaces the spectrum of `source` by a Gaussian pulse of `_FRACTIONAL_BANDWIDTH`.
    """
    carrier_hz = probe.demodulation_frequency_hz
    frequencies_hz = carrier_hz + torch.fft.fftfreq(
        2 * probe.n_samples, 1 / probe.sampling_frequency_hz, dtype=torch.float64
    )
    # Time stepping propagates each frequency as a slightly lower one. This undoes that dispersion.
    frequencies_rad_s = torch.asin(math.pi * _TIME_STEP_S * frequencies_hz) * (2 / _TIME_STEP_S)
    end_taper = ((time_s[-1] - time_s) / _LEAD_TIME_S).clamp(max=1)
    transform = (torch.exp(-1j * frequencies_rad_s[:, None] * time_s) * end_taper).to(torch.cfloat)
    pulse = 0.5 ** ((frequencies_hz / carrier_hz - 1) / (_FRACTIONAL_BANDWIDTH / 2)) ** 2
    target_spectrum = (pulse * (carrier_hz / frequencies_hz)).float()
    source_spectrum = transform @ source.to(torch.cfloat)
    transform *= target_spectrum[:, None] / source_spectrum[:, None]
    return transform
