"""Single scattering G, from a reflectivity image to multistatic spectra, and its adjoint."""

from copy import copy
from typing import Self

from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.field_of_view import FieldOfView
from dbrefocus.engine.operators.ray.pairwise import PairwiseOperator
from dbrefocus.engine.operators.ray.patches.operator import PatchOperator
from dbrefocus.engine.operators.ray.paths import BasebandSampling
from dbrefocus.engine.tensors.pairs import sum_reciprocal_pairs, unpack_symmetric


def build_multistatic_sampling(encoding: Encoding, band: Band) -> BasebandSampling:
    """Return the sampling that covers every multistatic echo that can reach a frame."""
    return BasebandSampling(
        encoding.acquisition, band, encoding.fourier.bin_width_hz, start_s=encoding.support_s[0]
    )


def build_pairwise_operator(
    encoding: Encoding, band: Band, field_of_view: FieldOfView
) -> PairwiseOperator:
    """Return the exact operator for `field_of_view`, with the pulse spectrum as its gain."""
    sampling = build_multistatic_sampling(encoding, band)
    return PairwiseOperator(encoding.kernels, field_of_view, sampling, gain=band.pulse_spectrum)


class MultistaticScattering:
    """G: the spectra of `pair_operator`, expanded by reciprocity, times the element responses."""

    def __init__(
        self, encoding: Encoding, band: Band, pair_operator: PairwiseOperator | PatchOperator
    ) -> None:
        self.pair_operator = pair_operator
        self._frequencies_hz = band.frequencies_hz
        self._element_count = encoding.acquisition.n_elements
        self._device = encoding.kernels.device
        #: (transmit or receive, band bin, element); None for ideal elements.
        self._element_responses: Tensor | None = None

    @classmethod
    def from_field_of_view(cls, encoding: Encoding, band: Band, field_of_view: FieldOfView) -> Self:
        """Return G through a `PairwiseOperator`, for ideal elements."""
        return cls(encoding, band, build_pairwise_operator(encoding, band, field_of_view))

    def with_calibration(self, calibration: Calibration) -> Self:
        """Return a copy, with shared tables, for the element terms of `calibration`."""
        scattering = copy(self)
        scattering._element_responses = None
        if not calibration.has_ideal_elements:
            scattering._element_responses = calibration.compute_element_responses(
                self._frequencies_hz, self._device
            )
        return scattering

    def forward(self, images: Tensor) -> Tensor:
        """Return G·images, as (batch, band bin, element, receiver)."""
        spectra = unpack_symmetric(self.pair_operator.forward(images).mT, self._element_count)
        if self._element_responses is not None:
            transmit_response, receive_response = self._element_responses
            spectra.mul_(transmit_response[:, :, None]).mul_(receive_response[:, None])
        return spectra

    def adjoint(self, spectra: Tensor) -> Tensor:
        """Return Gᴴ·spectra, as (batch, row, column)."""
        return self.pair_operator.adjoint(self.reduce_to_pair_spectra(spectra))

    def reduce_to_pair_spectra(self, spectra: Tensor) -> Tensor:
        """Return (batch, pair, band bin): the steps of `adjoint` that precede `pair_operator`."""
        if self._element_responses is not None:
            transmit_conjugate, receive_conjugate = self._element_responses.conj()
            spectra = (spectra * transmit_conjugate[:, :, None]).mul_(receive_conjugate[:, None])
        return sum_reciprocal_pairs(spectra)
