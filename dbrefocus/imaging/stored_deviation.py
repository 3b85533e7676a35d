"""The image's standard deviation on the coarse grid of a result file, for `dbrefocus image`."""

import torch
from scipy.interpolate import RegularGridInterpolator
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import check_axes
from dbrefocus.engine.result import Recovery
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.errors import InputError
from dbrefocus.imaging.beamformer import Beamformer, ImageGrid
from dbrefocus.imaging.deviation import ImageDeviationEstimator
from dbrefocus.kernels import Kernels

_PIXELS_PER_WAVELENGTH = 1.0  # the deviation is pooled over two wavelengths
_MAX_POSTERIOR_SAMPLE_COUNT = 4  # more change a pooled deviation little
_POWER_EPSILON = 1e-38  # prevents a division by zero


def build_deviation_grid(multistatic: Acquisition) -> ImageGrid | None:
    """Return the grid of the stored deviation, or None if the data cannot be imaged."""
    try:
        check_axes(multistatic)
        return ImageGrid.from_acquisition(multistatic, _PIXELS_PER_WAVELENGTH)
    except InputError:
        return None


class StoredDeviationEstimator:
    """Estimates the standard deviation of a recovery's image by beamforming its posterior samples.

    `Recovery.variance` alone cannot give it, because the errors of the traces add coherently.

    Args:
        multistatic: The description of the recovered data.
        grid: The result of `build_deviation_grid`.
        time_gain: (sample,) linear factors, applied before beamforming.
        kernels: The plan's kernels.
    """

    def __init__(
        self, multistatic: Acquisition, grid: ImageGrid, time_gain: Tensor, kernels: Kernels
    ) -> None:
        self._multistatic = multistatic
        self._grid = grid
        self._kernels = kernels
        self._gain = time_gain.to(kernels.device)[:, None]
        self._beamformer: Beamformer | None = None

    def __call__(self, recovery: Recovery) -> Tensor:
        """Return the deviation as (row, column). `recovery` must have samples and a variance."""
        assert recovery.samples is not None
        assert recovery.variance is not None
        beamformer = self._get_beamformer(recovery.calibration)
        errors = recovery.samples[:_MAX_POSTERIOR_SAMPLE_COUNT] - recovery.mean
        error_power = compute_power(errors).mean()
        variance_inflation = float(recovery.variance.mean() / (error_power + _POWER_EPSILON))
        # The mean is first in the batch so that it determines the matched filter.
        frames = torch.cat([recovery.mean[None], errors]).mul_(self._gain)
        estimator = ImageDeviationEstimator(beamformer)
        return estimator(beamformer.beamform_batch(frames)[1:], variance_inflation)

    def _get_beamformer(self, calibration: Calibration | None) -> Beamformer:
        """Return the cached beamformer, rebuilding it if `calibration` focuses differently."""
        if not self._beamformer or (
            calibration and not self._beamformer.calibration.has_same_focusing(calibration)
        ):
            self._beamformer = Beamformer(
                self._multistatic, self._grid, calibration=calibration, device=self._kernels
            )
        return self._beamformer


def resample_to_grid(values: Tensor, x_m: Tensor, z_m: Tensor, grid: ImageGrid) -> Tensor:
    """Return `values` interpolated linearly onto `grid`, on the CPU.

    `values` is (row, column), with rows at `z_m` and columns at `x_m`. The result is zero beyond
    those axes, and outside `grid.inside`.
    """
    interpolator = RegularGridInterpolator(
        (z_m.numpy(), x_m.numpy()), values.numpy(), bounds_error=False, fill_value=0
    )
    pixels_zx_m = grid.compute_positions_m(0)[..., [2, 0]].numpy()
    return torch.from_numpy(interpolator(pixels_zx_m)).float() * grid.inside
