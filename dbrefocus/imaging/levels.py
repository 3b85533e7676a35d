"""Tracking of the B-mode reference level (0 dB), so that brightness is steady between images."""

import math
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from dbrefocus.errors import InputError
from dbrefocus.imaging.bmode import compute_reference_level

_TISSUE_QUANTILE = (
    0.9  # the envelope quantile used as the tissue level; a few bright points do not move it
)
_SAMPLED_PIXEL_COUNT = 8192
#: Levels are medians over this many images, so the first image has no effect after ten.
_HISTORY_LENGTH = 9
_MAX_CONTRAST_RISE_DB = 0.02  # per image, so that a passing needle does not dim the image
_SCENE_CHANGE_DB = 6.0  # a larger change of the tissue level resets the history


def measure_image_levels(envelope: Tensor, pixel_indices: Tensor) -> Tensor:
    """Return the reference level and the tissue level of one `envelope`, as (2,).

    `pixel_indices` holds the flat indices of the pixels inside the grid's mask.
    """
    pixel_stride = len(pixel_indices) // _SAMPLED_PIXEL_COUNT | 1
    sorted_values = envelope.take(pixel_indices[::pixel_stride]).sort().values
    tissue_level = sorted_values[int(_TISSUE_QUANTILE * (len(sorted_values) - 1))]
    return torch.stack([compute_reference_level(envelope), tissue_level])


@dataclass(frozen=True)
class _LevelHistory:
    """Recent tissue levels, and contrasts: the reference level over the tissue level."""

    tissue_levels_db: tuple[float, ...]
    contrasts_db: tuple[float, ...]
    rate_limited_contrast_db: float

    @property
    def reference_level(self) -> float:
        return 10 ** ((median(self.tissue_levels_db) + self.rate_limited_contrast_db) / 20)


def _extend_history(
    history: _LevelHistory | None, tissue_db: float, contrast_db: float
) -> _LevelHistory:
    """Return `history` with one more image, or a new history after a scene change."""
    if not history or abs(tissue_db - median(history.tissue_levels_db)) > _SCENE_CHANGE_DB:
        return _LevelHistory((tissue_db,), (contrast_db,), contrast_db)
    contrasts_db = (*history.contrasts_db, contrast_db)[-_HISTORY_LENGTH:]
    return _LevelHistory(
        tissue_levels_db=(*history.tissue_levels_db, tissue_db)[-_HISTORY_LENGTH:],
        contrasts_db=contrasts_db,
        rate_limited_contrast_db=min(
            median(contrasts_db), history.rate_limited_contrast_db + _MAX_CONTRAST_RISE_DB
        ),
    )


class ReferenceLevelTracker:
    """Provides the envelope shown as 0 dB: `fixed_level`, or else one that tracks the images."""

    def __init__(self, fixed_level: float | None = None) -> None:
        self.fixed_level = fixed_level
        self._healthy_history: _LevelHistory | None = None
        # `_healthy_history`, extended by any later images that are stale or have no contact.
        self._history: _LevelHistory | None = None

    @property
    def fixed_level(self) -> float | None:
        """The constant reference level, or None to track the images."""
        return self._fixed_level

    @fixed_level.setter
    def fixed_level(self, level: float | None) -> None:
        if level is not None and not 0 < level < math.inf:
            raise InputError(f"the white level must be positive, not {level:g}")
        self._fixed_level = level

    def __call__(
        self, image_levels: Tensor, is_stale: bool = False, has_contact: bool = True
    ) -> float:
        """Return the reference level for an image, given its `measure_image_levels` result.

        An image that is stale or has no contact does not affect any later healthy one. Without
        contact the level is held, so that noise stays dark.
        """
        reference_level, tissue_level = image_levels.tolist()
        if 0 < tissue_level < math.inf and (has_contact or not self._healthy_history):
            is_healthy = has_contact and not is_stale
            self._history = _extend_history(
                self._healthy_history if is_healthy else self._history,
                tissue_db=20 * math.log10(tissue_level),
                contrast_db=20 * math.log10(reference_level / tissue_level),
            )
            if is_healthy:
                self._healthy_history = self._history
        return self._fixed_level or (
            self._history.reference_level if self._history else reference_level
        )
