"""`ScatteringOperator` for straight rays."""

from copy import copy
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import is_matrix_array
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.interface import BeamformingOptions, ScatteringOperator
from dbrefocus.engine.operators.ray.beamformer import RayBeamformer
from dbrefocus.engine.operators.ray.field_of_view import FieldOfView
from dbrefocus.engine.operators.ray.illumination import RayIllumination
from dbrefocus.engine.operators.ray.refocusing import MediumRefocuser
from dbrefocus.engine.operators.ray.scattering import MultistaticScattering
from dbrefocus.engine.operators.ray.sensitivity import Sensitivity
from dbrefocus.engine.operators.ray.slowness_gradient import RaySlownessLinearisation
from dbrefocus.engine.operators.ray.tables import RayTables
from dbrefocus.kernels import Kernels
from dbrefocus.kernels.table import count_pairs

#: Pixels times element pairs in a search. The paper's size fits; a larger field of view uses only
#: its strongest pixels.
_MAX_SEARCH_PATH_COUNT = 5 * 10**8
_SEARCH_ECHO_FRACTION = 0.995  # that a search's pixels cover; the weakest pixels hold the rest
#: The same product, above which no slowness map is searched for; 128 elements to 47 mm at 6 MHz are
#: within it. Beyond it, the search could afford under an eighth of the pixels.
_MAX_SLOWNESS_PATH_COUNT = 4 * 10**9


class RayOperator(ScatteringOperator):
    """Each pixel reaches each element with one delay and one weight, which tables hold.

    The tables are fitted to the calibration's slowness map, so another map needs other tables.
    """

    def __init__(
        self,
        encoding: Encoding,
        band: Band,
        calibration: Calibration,
        tables: RayTables | None = None,
    ) -> None:
        """`tables` may be those of another encoding with the same `lag_range`."""
        super().__init__(encoding, band, calibration)
        self.tables = tables or RayTables(encoding, band, calibration)
        self._sensitivity = Sensitivity(encoding, band, self.tables.field_of_view)
        self.grid = self._sensitivity.grid
        self.frame_operator = self.tables.build_frame_operator(encoding, calibration)

    def forward(self, images: Tensor) -> Tensor:
        return self.frame_operator.forward(images)

    def adjoint(self, frames: Tensor) -> Tensor:
        return self.frame_operator.adjoint(frames)

    def scatter(self, images: Tensor) -> Tensor:
        return self._scattering.forward(images)

    def scatter_adjoint(self, spectra: Tensor) -> Tensor:
        return self._scattering.adjoint(spectra)

    def compute_normal_diagonal(self, variance_by_depth: Tensor) -> Tensor:
        return self._sensitivity.compute_normal_diagonal(variance_by_depth)

    def compute_element_intensities(self, pixel_indices: Tensor) -> Tensor:
        field_of_view = self.tables.field_of_view
        half_count, path_count = field_of_view.pixel_indices.shape
        path_numbers = torch.arange(half_count * path_count, device=self.encoding.kernels.device)
        path_map = field_of_view.to_image(path_numbers.view(half_count, path_count))
        paths = path_map.take(pixel_indices.to(path_map.device))
        intensities = field_of_view.amplitude.T[paths % path_count].cpu().T ** 2
        is_mirrored = (paths >= path_count).cpu()
        return intensities.flip(0).where(is_mirrored, intensities)

    @classmethod
    def create_beamformer(
        cls,
        multistatic: Acquisition,
        grid: ImageGrid,
        calibration: Calibration,
        options: BeamformingOptions,
        kernels: Kernels,
    ) -> RayBeamformer:
        return RayBeamformer(multistatic, grid, calibration, options, kernels)

    def with_calibration(self, calibration: Calibration) -> Self:
        if calibration.medium != self.calibration.medium:
            return type(self)(self.encoding, self.band, calibration)
        operator = copy(self)
        operator.calibration = calibration
        if not calibration.has_same_paths(self.calibration):
            field_of_view = self.tables.field_of_view
            operator.tables = RayTables(self.encoding, self.band, calibration, field_of_view)
        elif calibration.has_same_element_terms(self.calibration):
            return operator
        operator.frame_operator = operator.tables.build_frame_operator(self.encoding, calibration)
        vars(operator).pop("_scattering", None)
        return operator

    def with_encoding(self, encoding: Encoding) -> Self:
        return type(self)(encoding, self.band, self.calibration, self.tables)

    @property
    def illumination(self) -> RayIllumination:
        return self.tables.illumination

    def linearise_uniform_medium(self, strength: Tensor) -> MediumRefocuser:
        pixels = self._select_search_pixels(self.tables.field_of_view, strength)
        return MediumRefocuser(self.encoding, self.band, pixels, self.calibration.medium)

    @property
    def supports_slowness_search(self) -> bool:
        acquisition = self.encoding.acquisition
        pixel_count = self.tables.field_of_view.pixel_indices.numel()
        path_count = count_pairs(acquisition.n_elements) * pixel_count
        return path_count <= _MAX_SLOWNESS_PATH_COUNT and not is_matrix_array(acquisition)

    def linearise_slowness(self, strength: Tensor) -> RaySlownessLinearisation:
        pixels = self._select_search_pixels(self.tables.field_of_view.expand_symmetry(), strength)
        return RaySlownessLinearisation(self.encoding, self.band, pixels, self.calibration)

    @cached_property
    def _scattering(self) -> MultistaticScattering:
        """G is built on first use, since a candidate calibration that is rejected needs none."""
        return self.tables.scattering.with_calibration(self.calibration)

    def _select_search_pixels(self, field_of_view: FieldOfView, strength: Tensor) -> FieldOfView:
        affordable_count = _MAX_SEARCH_PATH_COUNT // count_pairs(
            self.encoding.acquisition.n_elements
        )
        cumulative = strength.flatten().sort(descending=True).values.double().cumsum(0)
        covering_count = int((cumulative < _SEARCH_ECHO_FRACTION * cumulative[-1]).sum()) + 1
        return field_of_view.select_strongest_pixels(
            strength, min(affordable_count, covering_count)
        )
