"""The layout of frames in a scanner's raw buffer, and their extraction from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.fourier import find_fast_fft_length
from dbrefocus.engine.tensors.arrays import as_aligned_tensor
from dbrefocus.errors import InputError


@dataclass(frozen=True, eq=False)
class Layout:
    """The location of each trace in a raw buffer.

    A buffer is (row, channel), with records stacked along its rows, and may be padded. It can hold
    several frames, called parts. IQ data have I and then Q in consecutive rows.
    """

    first_rows: NDArray[np.int64]  # (part, transmit, element)
    channels: NDArray[np.int64]  # (transmit, element)
    gains: NDArray[np.float64]  # (transmit, element), divided out; zero for an inactive receiver
    n_samples: int
    q_sign: int = 0  # 1 or −1 for IQ, and 0 for RF
    header_samples: int = 0  # leading samples of each record that hold no echo, and are zeroed
    q_delay_samples: float = 0.0  # the delay of each Q sample after its I sample

    @property
    def n_parts(self) -> int:
        """The number of frames in one buffer."""
        return len(self.first_rows)

    @property
    def frame_shape(self) -> tuple[int, int, int]:
        """(transmit, sample, receiver)."""
        return len(self.channels), self.n_samples, self.channels.shape[1]

    def check_size(self, n_rows: int, n_channels: int) -> None:
        """Raise `InputError` if a buffer of (`n_rows`, `n_channels`) is too small."""
        required_rows = int(self.first_rows.max()) + self.n_samples * (1 + abs(self.q_sign))
        if n_rows < required_rows or n_channels <= self.channels.max():
            raise InputError(
                f"the buffer has {n_rows} rows and {n_channels} channels, "
                f"but the sequence fills {required_rows} and {self.channels.max() + 1}"
            )

    def view_buffer(self, buffer: Any) -> Tensor:
        """Validate `buffer` and return it as (row, channel), with its device and type unchanged."""
        try:
            values = as_aligned_tensor(buffer)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"the buffer is not an array of numbers: {error}") from error
        if values.ndim == 3 and self.q_sign and values.shape[1] == 2:
            values = values.flatten(0, 1)
        values = values[..., 0] if values.shape[2:] == (1,) else values
        if values.ndim != 2 or values.is_complex() or not values.dtype.is_signed:
            raise InputError(
                f"the buffer is {values.dtype} of {tuple(values.shape)}, "
                "but should be signed real numbers (row, channel)"
            )
        self.check_size(*values.shape)
        return values


class FrameExtractor:
    """Gathers frames from buffers on `device`, in the format of `Acquisition.view_frame`."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        rows_per_sample = 1 + abs(layout.q_sign)
        self._first_rows = torch.from_numpy(layout.first_rows).to(device)[:, :, None, :, None]
        row_offsets = torch.arange(layout.n_samples * rows_per_sample, device=device)
        self._row_offsets = row_offsets.view(-1, 1, rows_per_sample)
        self._channels = torch.from_numpy(layout.channels).to(device)[:, None, :, None]
        gains = layout.gains
        inverse_gains = np.divide(1, gains, np.zeros(gains.shape), where=gains != 0)
        scale = inverse_gains[:, None, :, None] * np.array([1, layout.q_sign][:rows_per_sample])
        self._scale = torch.from_numpy(scale).to(device, torch.float32)
        self._header_samples = layout.header_samples
        self._q_phasors = None
        if layout.q_sign and layout.q_delay_samples:
            # Pad to twice the record, so that neither end wraps around.
            self._fft_length = find_fast_fft_length(2 * layout.n_samples)
            cycles = np.fft.rfftfreq(self._fft_length)[:, None] * layout.q_delay_samples
            phasors = torch.from_numpy(np.exp(-2j * np.pi * cycles))
            self._q_phasors = phasors.to(device, torch.complex64)

    def __call__(self, buffer: Tensor, part: int, first_row: int = 0) -> Tensor:
        """Return frame `part` in float32, with the receive gains divided out.

        `buffer` is the result of `Layout.view_buffer`, from row `first_row` onward.
        """
        values = buffer[
            self._first_rows[part] - first_row + self._row_offsets, self._channels
        ].float()
        values.mul_(self._scale)[:, : self._header_samples].zero_()
        if self._q_phasors is not None:  # interpolate Q to the times of I
            q = values[..., 1]
            dc_offset = q.mean(dim=1, keepdim=True)  # zero padding would make it ring at both ends
            spectrum = torch.fft.rfft(q - dc_offset, self._fft_length, dim=1) * self._q_phasors
            q.copy_(torch.fft.irfft(spectrum, self._fft_length, dim=1)[:, : q.shape[1]] + dc_offset)
        return values.squeeze(3)


@dataclass(frozen=True)
class Setup:
    """A scanner's configuration, in the form that `Plan` and `Scanner` accept."""

    acquisition: Acquisition
    layout: Layout
    time_gain: NDArray[np.float64] | None  # (sample,), as a linear factor
    center_frequency_hz: float  # of the transmitted pulse
    frame_period_s: float | None
