"""The laterally invariant (Toeplitz) component of multistatic data: U[t, r] = g[|t − r|].

Flat layers produce it by paths that single scattering lacks: surface waves, mode conversion and
reverberation. It has one unknown for each element offset, so two transmits determine it.
"""

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_depth_power, smooth_axis

#: Relative to the mean diagonal of the Gram matrix. From 0.05 to 0.3 changes a measured block's
#: correlation by 0.001.
_DAMPING = 0.1
_SMOOTHING_PERIODS = 4


class ToeplitzComponent:
    """The damped least-squares fit of g to a residual (transmit, sample, receiver).

    Only the constructor and `estimate_energy_fraction` read values on the host.
    """

    def __init__(self, encoding: Encoding, band: Band, calibration: Calibration) -> None:
        self._encoding = encoding
        self._bins = band.bins
        self._matrix = encoding.matrix[band.bins]
        device = self._matrix.device
        element_count = self._matrix.shape[2]
        element_indices = torch.arange(element_count, device=device)
        self._offsets = (element_indices[:, None] - element_indices).abs()
        self._transmit_response, self._receive_response = calibration.compute_element_responses(
            band.frequencies_hz, device
        )

        gram = self._compute_gram_matrices()
        identity = torch.eye(element_count, dtype=torch.float32, device=device)
        mean_diagonal = gram.diagonal(dim1=1, dim2=2).real.mean()
        self._inverse = torch.linalg.inv(gram + _DAMPING * mean_diagonal * identity).contiguous()

        # The fraction of unstructured reciprocal data that the fit captures, from one random draw.
        generator = torch.Generator(device).manual_seed(0)
        noise = torch.randn(gram.shape, dtype=gram.dtype, device=device, generator=generator)
        frame = self._encode_spectra((noise + noise.mT) * band.pulse_spectrum[:, None, None])
        self._null_fraction = float(
            self._compute_fitted_power(frame).sum() / self._compute_smoothed_power(frame).sum()
        )

    def estimate_energy_fraction(self, residual: Tensor) -> float:
        """Return the bias-corrected fraction of the energy of `residual` that is Toeplitz."""
        total_power = self._compute_smoothed_power(residual)
        toeplitz_power = self._correct_bias(self._compute_fitted_power(residual), total_power)
        return float(toeplitz_power.sum() / (total_power.sum() + DIVISION_EPSILON))

    def __call__(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return the component of `residual`, with a Wiener gain for each depth.

        It is returned as spectra (band bin, element, receiver), and as the frame that they encode.
        """
        fitted_power = self._compute_fitted_power(residual)
        toeplitz_power = self._correct_bias(fitted_power, self._compute_smoothed_power(residual))
        gain = toeplitz_power.clamp(min=0) / (fitted_power + DIVISION_EPSILON)
        spectra = self._fit_spectra(residual * gain.clamp(max=1)[:, None])
        return spectra, self._encode_spectra(spectra)

    def _compute_gram_matrices(self) -> Tensor:
        """Return the normal matrices of the map from g to a frame: (band bin, offset, offset)."""
        transmit_count, element_count = self._matrix.shape[1:]
        grams = []
        for matrix, transmit_response, receive_response in zip(
            self._matrix, self._transmit_response, self._receive_response, strict=True
        ):
            # (transmit, receiver, offset)
            design = matrix.new_zeros(transmit_count, element_count, element_count)
            excitation = (matrix * transmit_response)[:, None].expand_as(design)
            design.scatter_add_(2, self._offsets.expand_as(design), excitation)
            design = (design * receive_response[:, None]).flatten(0, 1)
            grams.append(design.mH @ design)
        return torch.stack(grams)

    def _correct_bias(self, fitted_power: Tensor, total_power: Tensor) -> Tensor:
        """Return `fitted_power` without the part that unstructured data would produce."""
        excess_power = fitted_power - self._null_fraction * total_power
        return excess_power / max(1 - self._null_fraction, 0.5)

    def _compute_fitted_power(self, frame: Tensor) -> Tensor:
        return self._compute_smoothed_power(self._encode_spectra(self._fit_spectra(frame)))

    def _compute_smoothed_power(self, frame: Tensor) -> Tensor:
        kernels = self._encoding.kernels
        period_samples = self._encoding.acquisition.period_samples
        depth_power = compute_depth_power(kernels, frame, period_samples)
        return smooth_axis(kernels, depth_power, _SMOOTHING_PERIODS * period_samples)

    def _fit_spectra(self, frame: Tensor) -> Tensor:
        matmul = self._encoding.kernels.matmul
        pair_response = self._transmit_response[:, :, None] * self._receive_response[:, None]
        spectrum = self._encoding.fourier.compute_spectrum(frame, self._bins)
        backprojection = matmul(self._matrix.mH, spectrum) * pair_response.conj()
        offset_sums = backprojection.new_zeros(backprojection.shape[:2])
        offset_sums.index_add_(1, self._offsets.flatten(), backprojection.flatten(1))
        coefficients = matmul(self._inverse, offset_sums[..., None])[..., 0]
        return coefficients[:, self._offsets] * pair_response

    def _encode_spectra(self, spectra: Tensor) -> Tensor:
        encoding = self._encoding
        encoded = encoding.kernels.matmul(self._matrix, spectra)
        return encoding.fourier.compute_signal(encoded, encoding.acquisition.n_samples, self._bins)
