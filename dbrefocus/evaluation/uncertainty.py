"""Scores of how well posterior samples predict the error of the posterior mean."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, stats
from torch import Tensor

from dbrefocus.engine.result import Recovery
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.imaging.beamformer import Beamformer

#: The standard deviation of the Gaussian window that `rho` pools over.
POOLING_SIGMA_M = 1e-3


def compute_uncertainty_scores(
    beamformer: Beamformer, recovery: Recovery, truth: Tensor
) -> dict[str, float]:
    """Compare the beamformed variance of `recovery.samples` with the error against `truth`.

    A pixel's error is a single random draw, so even the exact variance ranks errors imperfectly.

    Returns:
        rho: Spearman's ρ of variance and squared error, both pooled over `POOLING_SIGMA_M`.
        rho_by_pixel: The same without pooling.
        exact_rho_by_pixel: The `rho_by_pixel` of errors drawn with exactly this variance.
        coverage_50, coverage_90: The fraction of I and Q errors inside the 50% and 90% intervals.
        variance_over_error: The result of `compute_variance_error_ratio`.
    """
    assert recovery.samples is not None
    grid = beamformer.grid
    inside_mask = grid.inside.numpy()
    pixel_spacing_m = np.array([grid.z_m.diff()[0], grid.x_m.diff()[0]])
    error = beamformer(recovery.mean.cpu() - truth).cpu().numpy()
    squared_deviations = [
        compute_power(beamformer(sample - recovery.mean)).cpu().numpy()
        for sample in recovery.samples
    ]
    variance = np.mean(squared_deviations, axis=0)
    # A sampler's mean is the average of its samples, which removes one degree of freedom.
    is_sample_mean = recovery.method == "flow"
    sample_count = len(recovery.samples)
    degrees_of_freedom = sample_count - is_sample_mean
    variance *= (sample_count + is_sample_mean) / degrees_of_freedom

    def compute_rho(squared_error: NDArray[np.floating], sigma_m: float = 0.0) -> float:
        def pool_pixels(values: NDArray[np.floating]) -> NDArray[np.floating]:
            return ndimage.gaussian_filter(values, sigma_m / pixel_spacing_m)[inside_mask]

        window_weights = pool_pixels(inside_mask * 1.0)
        pooled_variance = pool_pixels(variance) / window_weights
        pooled_error = pool_pixels(squared_error) / window_weights
        return float(stats.spearmanr(pooled_variance, pooled_error).statistic)

    def compute_coverage(probability: float) -> float:
        # The variance is estimated from I and Q of each sample, so the interval is Student's t.
        quantile = stats.t.ppf((1 + probability) / 2, 2 * degrees_of_freedom)
        half_width = quantile * np.sqrt(variance / 2)
        is_covered = [(abs(part) <= half_width)[inside_mask] for part in (error.real, error.imag)]
        return float(np.mean(is_covered))

    squared_error = abs(error) ** 2
    ideal_squared_error = variance * np.random.default_rng(0).exponential(size=variance.shape)
    return {
        "rho": compute_rho(squared_error, POOLING_SIGMA_M),
        "rho_by_pixel": compute_rho(squared_error),
        "exact_rho_by_pixel": compute_rho(ideal_squared_error),
        "coverage_50": compute_coverage(0.5),
        "coverage_90": compute_coverage(0.9),
        "variance_over_error": compute_variance_error_ratio(recovery, truth),
    }


def compute_variance_error_ratio(recovery: Recovery, truth: Tensor) -> float:
    """Return the mean predicted variance over the mean squared error, in channel data."""
    assert recovery.variance is not None
    mean_squared_error = compute_power(recovery.mean.cpu() - truth).mean()
    return float(recovery.variance.mean().cpu() / mean_squared_error)
