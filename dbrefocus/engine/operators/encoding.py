"""The encoding operator, which maps multistatic data to the frame that the scanner records."""

import math
from functools import cached_property

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import SAMPLE_TOLERANCE, Acquisition
from dbrefocus.engine.operators.fourier import FourierTransform, find_fast_fft_length
from dbrefocus.engine.operators.reception import PartialApertureDecoder
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.kernels import Kernels

#: The minimum margin for delayed transmits, which holds the tails of a fractional delay.
_MIN_MARGIN_SAMPLES = 8


class Encoding:
    """A = F⁻¹HF, with H(f)[n, e] = apodization[n, e]·exp(−2πi f lag[n, e]).

    The lag is the firing delay relative to the start of transmit n's record. Transforms are padded
    by the range of the lags, so that no echo wraps around.

    Args:
        acquisition: The transmits and the sampling of the encoded frame.
        kernels: The kernels to compute with, which determine the device.
        margin_samples: Padding on both sides, for a model of echoes that begin outside the window.
        lag_range: Lags in samples to reserve padding for, so that other sequences can reuse tables.
        window: The acquisition of the multistatic data, if they were recovered from other
            transmits. By default it is `acquisition.to_multistatic()`.
    """

    def __init__(
        self,
        acquisition: Acquisition,
        kernels: Kernels,
        margin_samples: int = 0,
        lag_range: tuple[float, ...] = (),
        window: Acquisition | None = None,
    ) -> None:
        self.acquisition = acquisition
        self.multistatic = window or acquisition.to_multistatic()
        self.kernels = kernels
        start_s = acquisition.start_times_s[:, None] - self.multistatic.start_times_s[0]
        self.lags_s = torch.from_numpy(acquisition.delays_s - start_s)
        is_active = torch.from_numpy(acquisition.apodization != 0)
        lag_samples = self.lags_s[is_active] * acquisition.sampling_frequency_hz
        #: The maximum separation of the delayed copies of one echo within a record.
        self.delay_span_samples = float(lag_samples.max() - lag_samples.min())
        self.mean_lag_samples = float(lag_samples.mean())
        #: Pure codes, such as Hadamard's, have one real matrix for all frequencies.
        self.is_pure_code = (
            not lag_samples.any() and self.multistatic.n_samples == acquisition.n_samples
        )
        if not self.is_pure_code:
            margin_samples = max(margin_samples, _MIN_MARGIN_SAMPLES)
        lag_limits = float(lag_samples.min()), float(lag_samples.max()), *lag_range
        earliest, latest = min(lag_limits), max(lag_limits)
        self.lag_range = earliest, latest
        self.margin_samples = margin_samples
        #: The padding that a transform needs beyond a span of echoes, to hold all their copies.
        self.pad_samples = math.ceil(latest - earliest) + 2 * margin_samples + 2
        #: The samples of multistatic time that contribute to a record; 0 is the first recovered.
        self.support = range(
            min(0, math.floor(SAMPLE_TOLERANCE - latest)) - margin_samples,
            max(self.multistatic.n_samples, math.ceil(acquisition.n_samples - earliest))
            + margin_samples,
        )
        self.fourier = FourierTransform(
            acquisition, find_fast_fft_length(len(self.support)), kernels
        )
        row_count = max(acquisition.n_transmits, acquisition.n_elements)
        required_bytes = 64 * self.fourier.n_bins * row_count * acquisition.n_elements
        check_memory("decoding one frame", required_bytes)
        #: H as (frequency, transmit, element), in complex64 on the device.
        self.matrix = self.compute_matrix(self.fourier.frequencies_hz).to(
            kernels.device, torch.cfloat
        )
        #: (transmit, 1, receiver): 1 for an active receiver, else 0. None if all are active.
        self.receive_mask: Tensor | None = None
        self.partial_aperture_decoder: PartialApertureDecoder | None = None
        if acquisition.listening is not None:
            self.receive_mask = torch.from_numpy(acquisition.listening[:, None]).to(
                self.matrix.real
            )
            self.partial_aperture_decoder = PartialApertureDecoder(
                acquisition.listening, self.matrix
            )

    def apply_receive_mask(self, frames: Tensor) -> Tensor:
        """Return `frames` with zeros for inactive receivers."""
        return frames if self.receive_mask is None else frames * self.receive_mask

    @property
    def support_s(self) -> tuple[float, float]:
        """The two ends of `support`, as times after firing."""
        start_s, rate_hz = self.multistatic.start_times_s[0], self.multistatic.sampling_frequency_hz
        return start_s + self.support.start / rate_hz, start_s + self.support.stop / rate_hz

    def compute_matrix(self, frequencies_hz: Tensor) -> Tensor:
        """Return H as (frequency, transmit, element), in complex128 on the CPU."""
        phase = -2 * math.pi * frequencies_hz[:, None, None] * self.lags_s
        return torch.from_numpy(self.acquisition.apodization) * torch.exp(1j * phase)

    @cached_property
    def singular_modes(self) -> tuple[Tensor, Tensor]:
        """H's left singular vectors (frequency, transmit, mode) and squared singular values.

        Modes are in descending order of gain. They are computed once, in float64.
        """
        frequencies_hz = torch.zeros(1) if self.is_pure_code else self.fourier.frequencies_hz
        matrix = self.compute_matrix(frequencies_hz)
        power, vectors = torch.linalg.eigh(matrix @ matrix.mH)
        n_modes = min(matrix.shape[1:])
        n_bins = len(self.matrix)
        vectors = vectors.flip(-1)[..., :n_modes].expand(n_bins, -1, -1)
        power = power.flip(-1)[:, :n_modes].clamp(min=0).expand(n_bins, -1)
        device = self.kernels.device
        return vectors.to(device, torch.cfloat).contiguous(), power.to(device, torch.float32)

    def forward(self, multistatic: Tensor) -> Tensor:
        """Map (..., element, sample, receiver) to (..., transmit, sample, receiver)."""
        return self.apply_receive_mask(
            self.apply_matrix(self.matrix, multistatic, self.acquisition.n_samples)
        )

    def adjoint(self, frame: Tensor) -> Tensor:
        """Map (..., transmit, sample, receiver) to (..., element, sample, receiver)."""
        return self.apply_matrix(
            self.matrix.mH, self.apply_receive_mask(frame), self.multistatic.n_samples
        )

    def apply_matrix(self, matrix: Tensor, signal: Tensor, n_samples: int) -> Tensor:
        """Return the first `n_samples` of `signal` (..., row, sample, receiver) under `matrix`.

        `matrix` is (frequency, output row, row). If it has one frequency, its real part is applied
        in the time domain, and the sample count is unchanged.
        """
        if len(matrix) == 1:
            values = torch.view_as_real(signal) if signal.is_complex() else signal
            mixed = matrix[0].real.contiguous() @ values.flatten(signal.ndim - 2)
            mixed = mixed.unflatten(-1, values.shape[signal.ndim - 2 :])
            return torch.view_as_complex(mixed) if signal.is_complex() else mixed
        return self.fourier.compute_signal(
            self.kernels.matmul(matrix, self.fourier.compute_spectrum(signal)), n_samples
        )
