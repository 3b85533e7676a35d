"""The B-mode and uncertainty images of a streamed frame: beamforming, then log compression."""

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.driver.frame_runner import FrameResult
from dbrefocus.engine.method import Solution
from dbrefocus.engine.runtime.stages import time_stage
from dbrefocus.imaging import bmode
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.deviation import ImageDeviationEstimator
from dbrefocus.imaging.levels import ReferenceLevelTracker, measure_image_levels


class ImageRenderer:
    """Beamforms solutions. `gain` (sample,) multiplies their multistatic data first."""

    def __init__(self, beamformer: Beamformer, gain: Tensor | None = None) -> None:
        self.beamformer = beamformer
        self._gain = gain
        self._deviation_estimator = ImageDeviationEstimator(beamformer)
        pixel_indices = beamformer.grid.compute_pixel_indices()[0]
        self._pixel_indices = pixel_indices.to(beamformer.kernels.device)

    def with_calibration(self, calibration: Calibration) -> "ImageRenderer":
        """Return a renderer with the same grid and gain that focuses through `calibration`."""
        beamformer = Beamformer(
            self.beamformer.acquisition,
            self.beamformer.grid,
            calibration=calibration,
            device=self.beamformer.kernels,
        )
        return ImageRenderer(beamformer, self._gain)

    @time_stage("imaging")
    def __call__(self, solution: Solution) -> dict[str, Tensor]:
        """Return the images before log compression, on the device, with no read on the host.

        "image" is complex (row, column), and "levels" is its `measure_image_levels`. "deviation" is
        its standard deviation, and is present only if the solution has a variance.
        """
        deviations = []
        if solution.posterior_deviations is not None and solution.variance_inflation:
            deviations.append(solution.posterior_deviations)
        frames = torch.cat([solution.mean[None], *deviations])
        if self._gain is not None:
            frames *= self._gain[:, None]
        images = self.beamformer.beamform_batch(frames, solution.medium)
        outputs = {
            "image": images[0],
            "levels": measure_image_levels(images[0].abs(), self._pixel_indices),
        }
        if deviations:
            outputs["deviation"] = self._deviation_estimator(
                images[1:], solution.variance_inflation
            )
        return outputs


def log_compress_outputs(
    result: FrameResult, level_tracker: ReferenceLevelTracker, range_db: float
) -> dict[str, Tensor | float]:
    """Return the image fields of `Output`, or no fields if `result` has no images.

    This reads the image's levels on the host, and updates `level_tracker` with them.
    """
    images = result.images
    if not images:
        return {}
    reference_level = level_tracker(
        images["levels"], is_stale=result.is_stale, has_contact=result.has_contact is not False
    )
    fields: dict[str, Tensor | float] = {
        "image": images["image"],
        "white": reference_level,
        "bmode_db": bmode.log_compress_envelope(images["image"].abs(), reference_level, range_db),
    }
    if "deviation" in images:
        fields["uncertainty_db"] = bmode.log_compress_envelope(
            images["deviation"], reference_level, range_db
        )
    return fields
