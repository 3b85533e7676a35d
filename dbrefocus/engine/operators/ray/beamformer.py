"""Delay-and-sum along straight rays, planned for one grid and one calibration."""

from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.interface import BeamformingOptions
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.operators.ray.delay_and_sum import DelayAndSum
from dbrefocus.engine.operators.ray.pairwise import PairwiseOperator
from dbrefocus.engine.operators.ray.patches.operator import PatchOperator
from dbrefocus.engine.operators.ray.pressure_field import build_transmit_receive_paths
from dbrefocus.kernels import Kernels


class RayBeamformer:
    """The ray operator's `MultistaticBeamformer`."""

    def __init__(
        self,
        multistatic: Acquisition,
        grid: ImageGrid,
        calibration: Calibration,
        options: BeamformingOptions,
        kernels: Kernels,
    ) -> None:
        self._delay_and_sum = delay_and_sum = DelayAndSum(multistatic, kernels)
        self.frequencies_hz = delay_and_sum.frequencies_hz
        self._element_responses = delay_and_sum.compute_element_responses(calibration)
        self._is_two_sided = options.pressure_field
        paths = delay_and_sum.build_paths(
            grid,
            calibration,
            apodize=options.apodize and not options.pressure_field,
            use_symmetry=not options.pressure_field,
        )
        self._operator: PatchOperator | PairwiseOperator
        if options.pressure_field:
            two_sided_paths = build_transmit_receive_paths(multistatic, paths)
            self._operator = delay_and_sum.build_pairwise_operator(two_sided_paths)
        else:
            self._operator = delay_and_sum.build_operator(paths)

    def compute_pair_spectra(self, frames: Tensor) -> Tensor:
        """Return (batch, pair, bin), with the elements' own delays and polarities undone."""
        return self._delay_and_sum.compute_pair_spectra(
            frames, self._element_responses, self._is_two_sided
        )

    def form_images(self, spectra: Tensor, medium: MediumState | None) -> Tensor:
        """Return (batch, row, column). The tables hold the map, so `medium` must be None."""
        assert medium is None
        return self._delay_and_sum.form_images(self._operator, spectra)
