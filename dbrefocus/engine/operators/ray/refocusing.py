"""The ray operator as a function of the speed of sound and the pulse delay, for a fixed image.

A change in either mostly displaces the scene, which the image's iterations follow only slowly. So
the pixels are displaced with it: of each path's change, only the component that no displacement of
its pixel explains is applied.
"""

from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.interface import PULSE_DELAY_INDEX, SOUND_SPEED_INDEX
from dbrefocus.engine.operators.ray.field_of_view import FieldOfView
from dbrefocus.engine.operators.ray.frame_operators import MultistaticFrameOperator
from dbrefocus.engine.operators.ray.scattering import MultistaticScattering
from dbrefocus.engine.tensors.pairs import unpack_symmetric

_FINITE_DIFFERENCE_WAVELENGTHS = 0.01  # the rms change of the paths in a finite difference
_DISTANCE_EPSILON_M = 1e-9  # keeps a distance that is a denominator above zero
_NORM_EPSILON = 1e-12  # added to a squared norm before dividing by its root


class MediumRefocuser:
    """The ray operator's `UniformMediumLinearisation`, on the pixels of `field_of_view`.

    `medium` is the speed of sound in m/s and the pulse delay in s that the paths were built for.
    """

    def __init__(
        self,
        encoding: Encoding,
        band: Band,
        field_of_view: FieldOfView,
        medium: tuple[float, float],
    ) -> None:
        acquisition = encoding.acquisition
        self._encoding = encoding
        self._band = band
        self._field_of_view = field_of_view
        self._medium = medium
        self._period_s = 1 / abs(band.centre_hz)
        self.scattering = self._build_scattering(field_of_view.distance_m)
        true = torch.ones(1, dtype=torch.bool, device=encoding.kernels.device)
        self.pixel_mask = field_of_view.to_image(true)

        wavelength_m = acquisition.sound_speed_m_s * self._period_s
        weight = field_of_view.amplitude**2
        range_m, basis = _compute_displacement_basis(acquisition, field_of_view, weight)
        speed_ratio = acquisition.sound_speed_m_s / medium[SOUND_SPEED_INDEX]
        #: (element, pixel) for each term: by the logarithm of the speed, and the delay in periods.
        self._path_derivatives_m = [
            _project_out(-range_m * speed_ratio, basis, weight),
            _project_out(torch.full_like(range_m, wavelength_m / 2), basis, weight),
        ]
        self._step_sizes = []
        for derivative_m in self._path_derivatives_m:
            rms_m = ((weight * derivative_m**2).sum() / weight.sum()).sqrt()
            self._step_sizes.append(
                _FINITE_DIFFERENCE_WAVELENGTHS * wavelength_m / float(rms_m + _DISTANCE_EPSILON_M)
            )

    def compute_spectra_and_derivatives(self, image: Tensor) -> list[Tensor]:
        """Return Gρ and its derivative by each term, as (decimated band bin, element, receiver)."""
        element_count = self._encoding.acquisition.n_elements
        bin_stride = self._band.compute_bin_stride(element_count)

        def compute_pair_spectra(scattering: MultistaticScattering) -> Tensor:
            return scattering.pair_operator.forward(image[None])[..., ::bin_stride]

        spectra = compute_pair_spectra(self.scattering)
        terms = [spectra]
        for step_size, derivative_m in zip(self._step_sizes, self._path_derivatives_m, strict=True):
            distance_m = self._field_of_view.distance_m + step_size * derivative_m
            terms.append(
                (compute_pair_spectra(self._build_scattering(distance_m)) - spectra) / step_size
            )
        return [unpack_symmetric(term.mT, element_count)[0] for term in terms]

    def update_medium(self, step: Tensor) -> tuple[float, float]:
        """Add `step` to both terms. Return the new speed in m/s and pulse delay in s."""
        speed_m_s, pulse_delay_s = self._medium
        log_speed_step = step[SOUND_SPEED_INDEX]
        delay_step_periods = float(step[PULSE_DELAY_INDEX])
        self._medium = (
            speed_m_s * float(log_speed_step.exp()),
            pulse_delay_s + delay_step_periods * self._period_s,
        )
        by_speed_m, by_delay_m = self._path_derivatives_m
        change_m = float(log_speed_step) * by_speed_m + delay_step_periods * by_delay_m
        distance_m = self._field_of_view.distance_m + change_m
        self._field_of_view = replace(self._field_of_view, distance_m=distance_m)
        self.scattering = self._build_scattering(distance_m)
        return self._medium

    def build_frame_operator(self, calibration: Calibration) -> MultistaticFrameOperator:
        """Return HG in the present medium, with the element terms of `calibration`."""
        scattering = self.scattering.with_calibration(calibration)
        return MultistaticFrameOperator(self._encoding, self._band, scattering)

    def _build_scattering(self, distance_m: Tensor) -> MultistaticScattering:
        field_of_view = replace(self._field_of_view, distance_m=distance_m)
        return MultistaticScattering.from_field_of_view(self._encoding, self._band, field_of_view)


def _compute_displacement_basis(
    acquisition: Acquisition, field_of_view: FieldOfView, weight: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Return the geometric range, and a basis of its changes when a pixel moves in z or x.

    All are (element, pixel). At each pixel, the basis is orthonormal under `weight`.
    """
    elements_m = weight.new_tensor(acquisition.element_positions_m).T.contiguous()
    pixels_m = field_of_view.positions_m.float().T
    x_m, y_m, z_m = ((pixels_m[axis, :, None] - elements_m[axis]).T for axis in range(3))
    range_m = y_m.square_().addcmul_(x_m, x_m).addcmul_(z_m, z_m).sqrt_()
    range_m.clamp_(min=_DISTANCE_EPSILON_M)
    basis: list[Tensor] = []
    for direction_cosine in (z_m.div_(range_m), x_m.div_(range_m)):
        residual = _project_out(direction_cosine, basis, weight)
        squared_norm = (weight * residual**2).sum(dim=0)
        basis.append(residual * (squared_norm + _NORM_EPSILON).rsqrt())
    return range_m, basis


def _project_out(values: Tensor, basis: list[Tensor], weight: Tensor) -> Tensor:
    """Return `values` (element, pixel) minus each pixel's projection onto its `basis`."""
    for vector in basis:
        coefficient = (weight * vector).mul_(values).sum(dim=0)
        values = values.addcmul(vector, coefficient, value=-1)
    return values
