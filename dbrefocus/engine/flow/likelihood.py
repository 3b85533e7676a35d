"""The likelihood of one frame, y = Ax + noise, in a network's units.

States x are (sample, time, element, receiver), with I and Q of about unit variance. Variances
here are those of I or Q alone.
"""

from typing import Protocol

import torch
from torch import Tensor

from dbrefocus.engine.flow.baseband import Baseband
from dbrefocus.engine.flow.domain import Normalisation
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.kernels import Kernels

_MIN_RELATIVE_NOISE = 1e-4  # as a fraction of the echo power
_NOISE_LEVEL_COUNT = 4
#: As a fraction of the mean mode power. The ends of the record leak into weak modes, and the
#: inverse must not amplify that leakage.
_MIN_RELATIVE_DAMPING = 0.03


class Likelihood(Protocol):
    """The operations on a measurement that the samplers use."""

    kernels: Kernels

    def compute_guidance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return Aᴴ(y − Ax), and ‖y − Ax‖ for each sample."""

    def compute_correction(self, x: Tensor, variance: Tensor, jitter: Tensor | None) -> Tensor:
        """Return the posterior mean minus `x`, for a white prior with mean `x` and `variance`.

        `jitter` is unit noise shaped like y for each sample. It is scaled to the noise level and
        added to y.
        """

    def compute_resolved_component(self, displacement: Tensor, variance: Tensor) -> Tensor:
        """Return the decrease in `compute_correction` when `displacement` is added to x."""

    def compute_resolved_fraction(self, variance: Tensor) -> Tensor:
        """Return (time,): the fraction of a white prior of `variance` that the frame determines."""

    @property
    def y(self) -> Tensor:
        """The measurement, as (time, transmit, receiver)."""


class _BaseLikelihood:
    """The normalised frame and its noise, for either kind of encoding.

    `frame` is (transmit, sample, receiver), and `noise` (sample,) is its complex noise variance.
    """

    def __init__(
        self,
        encoding: Encoding,
        baseband: Baseband,
        normalisation: Normalisation,
        frame: Tensor,
        noise: Tensor,
    ) -> None:
        self.kernels = encoding.kernels
        acquisition = encoding.acquisition
        y = baseband.to_network(frame)
        noise = baseband.select_nearest_samples(noise)

        total_power = compute_power(y).mean(dim=(1, 2))[baseband.recorded_slice]
        echo_power = (total_power - noise[baseband.recorded_slice]).maximum(0.1 * total_power)
        transmit_power = float((acquisition.apodization**2).sum(axis=1).mean())
        amplitude = normalisation.compute_reference_amplitude(
            self.kernels, echo_power / transmit_power
        )
        indices = torch.arange(len(y), device=y.device) - baseband.recorded_slice.start
        last_index = len(amplitude) - 1
        is_recorded = (indices >= 0) & (indices < len(amplitude))
        lag = round(encoding.mean_lag_samples * len(y) / encoding.fourier.length)
        #: (time, 1, 1): the recording's amplitude for one unit of x.
        self.reference_amplitude = amplitude[(indices + lag).clamp(0, last_index), None, None]

        # The paper's transmit weights are ±1, and ζ is chosen for those.
        peak_weight = float(abs(acquisition.apodization).max())
        scale = is_recorded / (peak_weight * amplitude[indices.clamp(0, last_index)])
        self._measurement_scale = scale[:, None, None]
        self.y = y * self._measurement_scale
        min_variance = _MIN_RELATIVE_NOISE * transmit_power / peak_weight**2
        noise_variance = noise[:, None, None] / 2 * self._measurement_scale**2
        self._noise_variance = noise_variance.clamp(min=min_variance)
        self._is_recorded = is_recorded[:, None, None]
        self._peak_weight = peak_weight
        self._mode_gains = encoding.singular_modes[1] / peak_weight**2  # (frequency, mode)
        self._mean_mode_gains = self._mode_gains.mean(dim=0)
        self._element_count = acquisition.n_elements

    def compute_resolved_fraction(self, variance: Tensor) -> Tensor:
        gains = self._mean_mode_gains
        wiener_gains = gains / (gains + self._noise_variance[:, 0] / variance)
        return wiener_gains.sum(dim=1) / self._element_count


class CodedLikelihood(_BaseLikelihood):
    """The `Likelihood` of a sequence without delays.

    Such a code mixes each time independently, so the noise at each depth is weighted exactly.
    """

    def __init__(
        self,
        encoding: Encoding,
        baseband: Baseband,
        normalisation: Normalisation,
        frame: Tensor,
        noise: Tensor,
    ) -> None:
        super().__init__(encoding, baseband, normalisation, frame, noise)
        singular_vectors = encoding.singular_modes[0][0]
        self._gains = self._mode_gains[0, :, None]
        self._matrix = encoding.matrix[0] / self._peak_weight * self._is_recorded
        self._modal_matrix = singular_vectors.mH @ self._matrix
        self._modal_y = singular_vectors.mH @ self.y

    def compute_guidance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.guidance(self._matrix, x, self.y)

    def compute_correction(self, x: Tensor, variance: Tensor, jitter: Tensor | None) -> Tensor:
        whitening = self._compute_whitening(variance)
        matrix = self._modal_matrix * whitening
        y = self._modal_y * whitening
        if jitter is None:
            return self.kernels.guidance(matrix, x, y)[0]
        jitter_scale = self._noise_variance.sqrt() * whitening
        perturbed_y = y + jitter[:, :, : len(self._gains)] * jitter_scale
        corrections = [
            self.kernels.guidance(matrix, x[index, None], sample_y)[0]
            for index, sample_y in enumerate(perturbed_y)
        ]
        return torch.cat(corrections)

    def compute_resolved_component(self, displacement: Tensor, variance: Tensor) -> Tensor:
        matrix = self._modal_matrix * self._compute_whitening(variance)
        return self.kernels.matmul(matrix.mH, self.kernels.matmul(matrix, displacement))

    def _compute_whitening(self, variance: Tensor) -> Tensor:
        return (self._gains + self._noise_variance / variance).rsqrt()


class DelayedLikelihood(_BaseLikelihood):
    """The `Likelihood` of a sequence with delays.

    Delays mix each frequency independently, but noise varies with depth. Each depth therefore
    interpolates between the inverses for the two nearest of `_NOISE_LEVEL_COUNT` noise levels.
    """

    def __init__(
        self,
        encoding: Encoding,
        baseband: Baseband,
        normalisation: Normalisation,
        frame: Tensor,
        noise: Tensor,
    ) -> None:
        super().__init__(encoding, baseband, normalisation, frame, noise)
        self._matrix = baseband.select_bins(encoding.matrix)
        self._singular_vectors = baseband.select_bins(encoding.singular_modes[0])
        self._gains = baseband.select_bins(self._mode_gains[..., None])
        self._min_damping = _MIN_RELATIVE_DAMPING * self._mode_gains.mean()

        log_noise = self._noise_variance.log10()
        low, high = log_noise[baseband.recorded_slice].aminmax()
        spacing = (high - low).clamp(min=1e-3) / (_NOISE_LEVEL_COUNT - 1)
        level_indices = torch.arange(_NOISE_LEVEL_COUNT, device=low.device)[:, None, None, None]
        log_levels = low + spacing * level_indices
        self._noise_levels = 10**log_levels  # (level, 1, 1, 1)
        weights = (1 - ((log_noise - log_levels) / spacing).abs()).clamp(min=0)
        self._level_weights = weights * self._is_recorded  # (level, time, 1, 1)

    def compute_guidance(self, x: Tensor) -> tuple[Tensor, Tensor]:
        residual = self._compute_residual(x)
        norm = torch.linalg.vector_norm(torch.view_as_real(residual).flatten(1), dim=1)
        adjoint = self._apply_matrix(self._matrix.mH, residual * self._measurement_scale)
        return adjoint * self.reference_amplitude, norm

    def compute_correction(self, x: Tensor, variance: Tensor, jitter: Tensor | None) -> Tensor:
        residual = self._compute_residual(x)
        if jitter is not None:
            residual = residual + jitter * self._noise_variance.sqrt()
        return self._apply_inverse(residual, variance)

    def compute_resolved_component(self, displacement: Tensor, variance: Tensor) -> Tensor:
        return self._apply_inverse(self._apply_forward(displacement), variance)

    def _apply_inverse(self, residual: Tensor, variance: Tensor) -> Tensor:
        """Apply the inverse of A, regularised for a white prior of `variance`."""
        # In the recording's units this remains a projection, however steep the depth gain is.
        scale = self._measurement_scale.where(self._is_recorded, 1)
        level_weights = self._level_weights / (scale * self._peak_weight**2)
        inverses = 1 / (self._gains + (self._noise_levels / variance).maximum(self._min_damping))
        matmul = self.kernels.matmul
        modes = sum(
            matmul(self._singular_vectors.mH, _compute_spectrum(residual * weights)) * inverse
            for weights, inverse in zip(level_weights, inverses, strict=True)
        )
        assert isinstance(modes, Tensor)
        signal = _compute_signal(matmul(self._matrix.mH, matmul(self._singular_vectors, modes)))
        return signal * (1 / self.reference_amplitude)

    def _apply_forward(self, x: Tensor) -> Tensor:
        """Return Ax."""
        encoded = self._apply_matrix(self._matrix, x * self.reference_amplitude)
        return encoded * self._measurement_scale

    def _compute_residual(self, x: Tensor) -> Tensor:
        return self.y - self._apply_forward(x)

    def _apply_matrix(self, matrix: Tensor, signal: Tensor) -> Tensor:
        """Multiply each frequency of `signal` by `matrix` (frequency, row, column)."""
        return _compute_signal(self.kernels.matmul(matrix, _compute_spectrum(signal)))


def _compute_spectrum(signal: Tensor) -> Tensor:
    return torch.fft.fft(signal, dim=1, norm="ortho").contiguous()


def _compute_signal(spectrum: Tensor) -> Tensor:
    return torch.fft.ifft(spectrum, dim=1, norm="ortho").contiguous()
