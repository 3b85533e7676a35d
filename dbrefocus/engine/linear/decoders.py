"""The linear decoders: one matrix for each frequency.

Bottenus, IEEE TUFFC 65(1), 2018; Ali et al., IEEE TUFFC 67(5), 2020.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing.noise import NoiseEstimate, estimate_weak_mode_noise
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON

LINEAR_METHODS = ("adjoint", "ramp", "tikhonov", "tsvd")
REGULARISED_METHODS = ("tikhonov", "tsvd")
#: The paper's 26 values of γ, as the arguments of `logspace`: first exponent, last exponent, count.
_GAMMA_LOGSPACE = -4, 1, 26
GAMMA_CANDIDATES = torch.logspace(*_GAMMA_LOGSPACE, dtype=torch.float64).tolist()
TSVD_GAMMA = 0.01
_GAMMA_HYSTERESIS = 1.01  # the current γ is kept while its error is within this factor of the best


@dataclass(frozen=True, eq=False)
class Decoding:
    """A linear decoder at one value of γ, which is None for an unregularised method."""

    encoding: Encoding
    decode: Callable[[Tensor], Tensor]
    gamma: float | None

    def __call__(self, frame: Tensor) -> Tensor:
        """Decode (..., transmit, sample, receiver) to (..., element, sample, receiver)."""
        return self.decode(self.encoding.apply_receive_mask(frame))


class LinearDecoder:
    """Builds the decodings of one of `LINEAR_METHODS`.

    γ is relative to each frequency's largest singular value.
    """

    def __init__(self, encoding: Encoding, method: str) -> None:
        self.encoding = encoding
        self.method = method
        self._cache: dict[float | None, Decoding] = {}

    def get_decoding(self, gamma: float | None) -> Decoding:
        """Return the decoding at `gamma`, and build it if it is not cached."""
        cache = self._cache  # replaced and never modified, so one read is a consistent snapshot
        decoding = cache.get(gamma)
        if decoding is None:
            decoding = Decoding(self.encoding, self._build_decode_function(gamma), gamma)
            # Keep two, since an automatic γ may alternate between neighbours from frame to frame.
            newest_entry = dict(list(cache.items())[-1:])
            self._cache = newest_entry | {gamma: decoding}
        return decoding

    def _build_decode_function(self, gamma: float | None) -> Callable[[Tensor], Tensor]:
        encoding = self.encoding
        fourier = encoding.fourier
        n_samples = encoding.multistatic.n_samples
        partial_decoder = encoding.partial_aperture_decoder
        if gamma is None or partial_decoder is None:
            matrix = self._build_decoding_matrix(gamma).resolve_conj().contiguous()
            return partial(encoding.apply_matrix, matrix, n_samples=n_samples)
        _, mode_gains = encoding.singular_modes
        damping = gamma**2 * mode_gains[:, 0]
        is_tsvd = self.method == "tsvd"

        def decode_frame(frame: Tensor) -> Tensor:
            decoded = partial_decoder.decode_spectrum(
                fourier.compute_spectrum(frame), damping, truncate=is_tsvd
            )
            return fourier.compute_signal(decoded, n_samples)

        return decode_frame

    def _build_decoding_matrix(self, gamma: float | None) -> Tensor:
        """Return the decoder as (frequency, element, transmit)."""
        encoding = self.encoding
        matrix = encoding.matrix[:1] if encoding.is_pure_code else encoding.matrix
        if self.method == "adjoint":
            return matrix.mH
        if self.method == "ramp":
            return matrix.mH * _compute_ramp_filter(encoding).to(matrix.device, torch.float32)
        assert gamma is not None
        vectors, mode_gains = encoding.singular_modes
        mode_gains = mode_gains[: len(matrix)]
        if self.method == "tikhonov":
            return encoding.kernels.pseudoinverse(matrix, gamma * mode_gains[:, 0].sqrt())
        inverse_gains = torch.where(mode_gains >= gamma**2 * mode_gains[:, :1], 1 / mode_gains, 0)
        vectors = vectors[: len(matrix)].to(torch.cdouble)
        decoder = matrix.mH.to(torch.cdouble) @ vectors * inverse_gains[:, None] @ vectors.mH
        return decoder.to(torch.cfloat)


def estimate_tikhonov_errors(encoding: Encoding, noise_estimate: NoiseEstimate) -> Tensor:
    """Return Tikhonov's expected NMSE on a frame, as a ratio, at each of `GAMMA_CANDIDATES`."""
    mode_power = noise_estimate.mode_power
    mode_gains = noise_estimate.mode_gains
    length = encoding.fourier.length
    white_noise = noise_estimate.noise_variance.sum() / length
    # Delayed copies of the echoes at each end fall outside the record, which acts as noise.
    truncation_noise = noise_estimate.record_edge_power * encoding.delay_span_samples / length
    weak_mode_noise = estimate_weak_mode_noise(mode_power, mode_gains)
    variance = weak_mode_noise.maximum(white_noise + truncation_noise)[:, None]
    echo_power = (mode_power - variance).mean(dim=1, keepdim=True).clamp(min=0) / mode_gains.mean()

    gammas = torch.logspace(*_GAMMA_LOGSPACE, dtype=mode_gains.dtype, device=mode_gains.device)
    damping = gammas[:, None, None] ** 2 * mode_gains[:, :1]
    filter_factors = mode_gains / (mode_gains + damping)
    bias_error = (1 - filter_factors) ** 2 * echo_power
    noise_error = filter_factors / (mode_gains + damping) * variance
    errors = (bias_error + noise_error).sum(dim=(1, 2))
    n_elements = encoding.acquisition.n_elements
    null_space_dimension = n_elements - mode_gains.shape[1]
    errors += null_space_dimension * echo_power.sum()
    return errors / (n_elements * echo_power.sum()).clamp(min=DIVISION_EPSILON)


def select_gamma(errors: Tensor, current_gamma: float | None = None) -> float:
    """Return the candidate γ that minimises `errors`, or `current_gamma` if it is within 1%."""
    error_values = errors.tolist()
    if current_gamma is not None:
        current_error = error_values[GAMMA_CANDIDATES.index(current_gamma)]
        if current_error <= _GAMMA_HYSTERESIS * min(error_values):
            return current_gamma
    return GAMMA_CANDIDATES[int(errors.argmin())]


def decode_reference(encoding: Encoding, frame: Tensor, method: str, gamma: float = 0.0) -> Tensor:
    """Decode `frame` with a reference implementation: a direct SVD, in float64 on the CPU."""
    fourier = replace(encoding.fourier, kernels=None)
    matrix = encoding.compute_matrix(fourier.frequencies_hz)
    left, singular_values, right = torch.linalg.svd(matrix, full_matrices=False)
    threshold = gamma * singular_values[:, :1]
    gains = {
        "adjoint": singular_values,
        "ramp": singular_values * _compute_ramp_filter(encoding)[:, 0],
        "tikhonov": singular_values / (singular_values**2 + threshold**2),
        "tsvd": torch.where(singular_values >= threshold, 1 / singular_values, 0),
    }[method]
    double_dtype = torch.promote_types(frame.dtype, torch.float64)
    spectrum = fourier.compute_spectrum(frame.cpu().to(double_dtype))
    decoded = right.mH * gains[:, None] @ (left.mH @ spectrum)
    return fourier.compute_signal(decoded, encoding.multistatic.n_samples)


def _compute_ramp_filter(encoding: Encoding) -> Tensor:
    """Return |frequency| over the sampling frequency, as (frequency, 1, 1)."""
    rate_hz = encoding.acquisition.sampling_frequency_hz
    return encoding.fourier.frequencies_hz.abs()[:, None, None] / rate_hz
