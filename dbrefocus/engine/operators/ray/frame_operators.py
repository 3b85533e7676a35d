"""The ray operator's two implementations of `FrameOperator`: HG and its adjoint."""

from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.patches.operator import PatchOperator
from dbrefocus.engine.operators.ray.scattering import MultistaticScattering


class MultistaticFrameOperator:
    """HG as G followed by H. With many transmits, skipping the multistatic data saves nothing."""

    def __init__(self, encoding: Encoding, band: Band, scattering: MultistaticScattering) -> None:
        self._encoding = encoding
        self._bins = band.bins
        self._scattering = scattering
        self._encoding_matrix = encoding.matrix[band.bins]

    def forward(self, images: Tensor) -> Tensor:
        """Return the frames HG·images."""
        return self.encode_spectra(self._scattering.forward(images))

    def adjoint(self, frames: Tensor) -> Tensor:
        """Return the images (HG)ᴴ·frames."""
        return self._scattering.adjoint(self.encode_spectra_adjoint(frames))

    def encode_spectra(self, multistatic_spectra: Tensor) -> Tensor:
        """Return the frames H·`multistatic_spectra`, from (batch, band bin, element, receiver)."""
        encoding = self._encoding
        spectra = encoding.kernels.matmul(self._encoding_matrix, multistatic_spectra)
        return encoding.fourier.compute_signal(spectra, encoding.acquisition.n_samples, self._bins)

    def encode_spectra_adjoint(self, frames: Tensor) -> Tensor:
        """Return Hᴴ·frames, as (batch, band bin, element, receiver)."""
        spectra = self._encoding.fourier.compute_spectrum(frames, self._bins)
        return self._encoding.kernels.matmul(self._encoding_matrix.mH, spectra)


class PatchFrameOperator:
    """HG with the encoding applied at each patch's skeleton elements, without multistatic data."""

    def __init__(
        self,
        encoding: Encoding,
        band: Band,
        patch_operator: PatchOperator,
        calibration: Calibration,
    ) -> None:
        def compute_calibrated_matrix(frequencies_hz: Tensor) -> Tensor:
            matrix = encoding.compute_matrix(frequencies_hz).to(encoding.matrix)
            responses = calibration.compute_element_responses(frequencies_hz, matrix.device)
            transmit_response = responses[0]
            return matrix * transmit_response[:, None]

        self._encoding = encoding
        self._bins = band.bins
        self.patch_operator = patch_operator.apply_transmit_encoding(
            compute_calibrated_matrix, encoding.acquisition.n_transmits
        )
        responses = calibration.compute_element_responses(band.frequencies_hz, band.bins.device)
        self._receive_response = responses[1, :, None]  # (band bin, 1, receiver)

    def forward(self, images: Tensor) -> Tensor:
        """Return the frames HG·images."""
        transmit_count, sample_count, _ = self._encoding.acquisition.frame_shape
        # (batch, receiver, transmit, band bin)
        trace_spectra = self.patch_operator.forward(images).unflatten(1, (-1, transmit_count))
        spectra = trace_spectra.permute(0, 3, 2, 1).contiguous().mul_(self._receive_response)
        return self._encoding.fourier.compute_signal(spectra, sample_count, self._bins)

    def adjoint(self, frames: Tensor) -> Tensor:
        """Return the images (HG)ᴴ·frames."""
        spectra = self._encoding.fourier.compute_spectrum(frames, self._bins)
        spectra.mul_(self._receive_response.conj())
        return self.patch_operator.adjoint(spectra.permute(0, 3, 2, 1).flatten(1, 2))
