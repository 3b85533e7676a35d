"""Score tests for changes that are too small to raise the misfit, but still degrade the result.

Each returns a non-negative scalar that is zero under the null hypothesis, with no read on the host.
"""

import torch
from torch import Tensor

from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power, compute_quantile, smooth_2d
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit

#: Clean frames showed up to 0.11, and an edge transmitter that died or recovered 0.19 to 0.8.
MAX_CLEAN_TRANSMIT_DRIFT = 0.15
#: Static frames showed 0, measured and full-wave ones too. 1 cm/s over four transmits shows 0.015
#: to 0.04 at 10 dB SNR.
MAX_CLEAN_MOTION = 0.01
_MIN_STANDARD_ERRORS = 4.0  # standard errors, for the maximum over about a hundred elements
_MOTION_PATCH_PIXELS = 6.0
#: The factor on the amplitude trend's energy, which is subtracted from the phase trend's. In a
#: static scene the two have the same distribution.
_MOTION_NULL_FACTOR = 2.0


def run_residual_tests(
    forward_model: ForwardModel, fit: FrameFit, scattered_spectra: Tensor | None = None
) -> dict[str, Tensor]:
    """Return the estimates `transmit_drift` and `motion`.

    `scattered_spectra` is Gρ as (band bin, element, receiver), with `image_gains` applied. It is
    computed if it is None.
    """
    if scattered_spectra is None:
        images = fit.image[None] * forward_model.image_gains
        scattered_spectra = forward_model.operator.scatter(images)[0]
    return {
        "transmit_drift": measure_transmit_drift(forward_model, scattered_spectra, fit.residual),
        "motion": measure_unmodelled_motion(forward_model, fit),
    }


def measure_transmit_drift(
    forward_model: ForwardModel, scattered_spectra: Tensor, residual: Tensor
) -> Tensor:
    """Return the largest significant error in one element's transmit gain, where 1 is typical.

    `scattered_spectra` is Gρ as (band bin, element, receiver), and `residual` is the frame − HGρ.
    """
    encoding = forward_model.encoding
    matrix = forward_model.band_matrix
    spectrum = encoding.fourier.compute_spectrum(residual, forward_model.band.bins)
    correlations = encoding.kernels.matmul(spectrum, scattered_spectra.mH)
    slopes = (correlations * matrix.conj()).real.sum(dim=(0, 1))
    row_norms = torch.linalg.vector_norm(torch.view_as_real(scattered_spectra), dim=(2, 3))
    row_energy = row_norms.square()
    row_energy *= compute_power(matrix).sum(dim=1)
    curvatures = row_energy.sum(dim=0) + DIVISION_EPSILON
    slope_variances = compute_power(spectrum).mean(dim=(1, 2)) @ row_energy / 2
    gain_errors = slopes / curvatures
    gain_errors = (gain_errors - compute_quantile(gain_errors, 0.5)).abs()
    significant_errors = gain_errors - _MIN_STANDARD_ERRORS * slope_variances.sqrt() / curvatures
    return (significant_errors * forward_model.transmit_gain_magnitudes).amax().clamp(min=0)


def measure_unmodelled_motion(forward_model: ForwardModel, fit: FrameFit) -> Tensor:
    """Return the fraction of the weighted residual that further motion would remove.

    Motion gives each patch a phase that is linear in the time of the transmit. A linear trend in
    amplitude has no such cause, and so measures what noise and other mismatch contribute.
    """
    if forward_model.encoding.acquisition.n_transmits < 2:
        return fit.variance.new_zeros(())
    times = forward_model.normalised_transmit_times
    weighted_residual = fit.weighting(fit.residual)
    trend_image = forward_model.operator.adjoint((weighted_residual * times[:, None, None])[None])[
        0
    ]
    slopes = fit.image.conj() * trend_image
    curvatures = compute_power(fit.image) * forward_model.compute_normal_diagonal(fit.weighting)
    maps = torch.stack([slopes.imag, slopes.real, curvatures])
    smoothed = smooth_2d(forward_model.encoding.kernels, maps, _MOTION_PATCH_PIXELS)
    reductions = smoothed[:2].square() / (smoothed[2] + DIVISION_EPSILON)
    phase_energy, amplitude_energy = reductions.sum(dim=(1, 2))
    excess = (phase_energy - _MOTION_NULL_FACTOR * amplitude_energy).clamp(min=0)
    residual_energy = (fit.residual.conj() * weighted_residual).real.sum()
    residual_energy /= forward_model.encoding.fourier.bins_per_frequency
    normalisation = fit.pixels_per_cell * times.square().mean() * residual_energy
    return excess / (normalisation + DIVISION_EPSILON)
