"""The intensity that candidate transmits would bring to the ray operator's pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import compute_carrier_phasor
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.ray.paths import Paths
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.errors import InputError

_FREQUENCY_COUNT = 12  # at which the transmitted field is computed


@dataclass(frozen=True, eq=False)
class RayIllumination:
    """The ray operator's `Illumination`, for the pixels of `paths`."""

    paths: Paths
    band: Band

    @property
    def pixel_indices(self) -> Tensor:
        """(half, pixel): flat indices into an image."""
        return self.paths.pixel_indices

    def compute_intensity(self, candidates: Acquisition) -> Tensor:
        """Return (candidate transmit, half and pixel), averaged over the band."""
        paths = self.paths
        element_count, path_count = paths.amplitude.shape
        if candidates.n_elements != element_count:
            raise InputError(
                f"the candidates have {candidates.n_elements} elements, "
                f"and the result {element_count}"
            )
        half_count = len(paths.pixel_indices)
        delays_s = torch.from_numpy(candidates.delays_s)
        apodization = torch.from_numpy(candidates.apodization).float()
        intensity = paths.amplitude.new_zeros(half_count, candidates.n_transmits, path_count)
        for frequency_hz, weight in self.band.sample_frequencies(_FREQUENCY_COUNT):
            matrix = compute_carrier_phasor(delays_s, 1 / frequency_hz, apodization)
            matrix = matrix.to(intensity.device)
            matrix_by_half = torch.stack([matrix, matrix.flip(1)][:half_count])
            wavelength_m = candidates.sound_speed_m_s / frequency_hz
            element_fields = compute_carrier_phasor(paths.distance_m, wavelength_m, paths.amplitude)
            intensity += weight * compute_power(matrix_by_half @ element_fields)
        return intensity.transpose(0, 1).flatten(1)
