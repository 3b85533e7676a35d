"""`Recording`: validates a `Source` of any format, and converts it to the engine's conventions."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import (
    Acquisition,
    check_shape,
    check_size,
    check_transmits,
)
from dbrefocus.engine.preprocessing import artefacts
from dbrefocus.engine.preprocessing.consistency.causes import check_consistency
from dbrefocus.engine.preprocessing.time_gain import (
    compute_multistatic_gain,
    remove_time_gain,
    validate_time_gain,
)
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.tensors.arrays import as_tensor, to_signed_float
from dbrefocus.errors import BadFrameError, InputError
from dbrefocus.io import pulses
from dbrefocus.io.pulse_compression import PulseCompressor
from dbrefocus.io.source import Array, Source

_MAX_SEARCHED_FRAMES = 64  # in one search for a non-zero frame
_ENERGY_EPSILON = 1e-300  # keeps the spectral centroid of an all-zero frame finite
_WAVEFORM_KEYS = "waveforms_two_way", "waveforms_one_way"  # in order of preference


class Recording:
    """The selected transmits of an open file. Frames are read one at a time.

    Args:
        source: The output of a format reader.
        transmit_indices: The stored transmits to read, in order. The default is all of them.
    """

    def __init__(self, source: Source, transmit_indices: Sequence[int] | None = None) -> None:
        self.source = source
        self.n_frames, self.n_stored_transmits, n_samples, n_receivers = source.shape
        if source.dtype.kind not in "iuf" or not self.n_frames:
            raise InputError(
                f"raw_data must hold frames of numbers, not {self.n_frames} of {source.dtype}"
            )
        positions_m = source.read_array("probe_geometry")
        n_elements = self._count_elements(positions_m)
        self._check_transmit_axis()
        check_size(self.n_stored_transmits, n_samples, n_elements)
        self.transmit_indices = list(
            range(self.n_stored_transmits) if transmit_indices is None else transmit_indices
        )
        check_transmits(self.transmit_indices, self.n_stored_transmits)
        check_memory("reading one frame", 32 * len(self.transmit_indices) * n_samples * n_elements)
        self._channel_elements = self._read_channel_elements(n_receivers, n_elements)
        listening = None
        if self._channel_elements is not None:
            is_connected = self._channel_elements[..., None] == torch.arange(n_elements)
            listening = is_connected.any(dim=1).numpy()
        carrier_hz = self._read_frequency_hz("demodulation_frequency")
        self.center_frequency_hz = self._read_frequency_hz("center_frequency") or carrier_hz
        # zea demodulates at the centre frequency by default.
        known_hz = self.center_frequency_hz if "zea" in source.format else carrier_hz
        if source.is_iq and not known_hz:
            raise InputError("demodulation_frequency is missing, and IQ data need it")
        rate_hz = source.read_scalar("sampling_frequency")
        if not self.center_frequency_hz:
            self.center_frequency_hz = self._estimate_normalised_frequency() * rate_hz
        has_iq_carrier = source.is_iq and "demodulation_frequency" in source.scan_values
        default_carrier_hz = 0.0 if has_iq_carrier else self.center_frequency_hz
        acquisition = Acquisition(
            element_positions_m=positions_m,
            delays_s=self.read_per_transmit_array("t0_delays", n_elements),
            apodization=self.read_per_transmit_array("tx_apodizations", n_elements),
            start_times_s=self.read_per_transmit_array("initial_times"),
            n_samples=n_samples,
            sampling_frequency_hz=rate_hz,
            demodulation_frequency_hz=carrier_hz or default_carrier_hz,
            is_iq=source.is_iq,
            sound_speed_m_s=source.read_scalar("sound_speed", 1540.0),
            element_width_m=source.read_scalar("element_width", 0.0) or None,
            listening=listening,
        )
        #: Whether the echoes are expected at twice the transmitted frequency.
        self.is_harmonic = abs(carrier_hz / self.center_frequency_hz - 2) < 0.25
        self._waveform_key = next(filter(self.has_scan_value, _WAVEFORM_KEYS), None)
        self._compressor = self._make_compressor(self._waveform_key) if self._waveform_key else None
        peaks_s, gains = self._estimate_pulse_peaks_and_gains()
        #: The time from firing to the pulse peak of the first selected transmit, without the lens.
        self.pulse_peak_s = float(peaks_s[0])
        lens_delay_s = self._compute_lens_delay_s(acquisition.sound_speed_m_s)
        self.acquisition = replace(
            acquisition,
            delays_s=acquisition.delays_s + (peaks_s - peaks_s[0])[:, None],
            apodization=acquisition.apodization * gains[:, None],
            pulse_delay_s=self.pulse_peak_s + lens_delay_s,
        )
        with suppress(InputError):  # invalid intervals only disable velocity estimation
            intervals_s = self._read_transmit_intervals_s()
            self.acquisition = replace(self.acquisition, time_to_next_transmit_s=intervals_s)
        #: The scanner's linear time gain at each sample; ones if the file has none.
        self.time_gain = self._read_time_gain()
        #: Whether a non-zero frame has been checked for consistency with `acquisition`.
        self.is_consistency_checked = False
        is_inactive = self._detect_inactive_traces()
        if is_inactive.any():
            receive_mask = ~is_inactive if listening is None else listening & ~is_inactive
            self.acquisition = replace(self.acquisition, listening=receive_mask)

    def frame(self, index: int) -> Tensor:
        """Return frame `index` as (transmit, sample, element), with the time gain removed.

        Any DC offset is removed with the gain. A coded excitation is compressed.
        """
        frame = self.read_raw_frame(index)
        return frame if (self.time_gain == 1).all() else remove_time_gain(frame, self.time_gain)

    def read_raw_frame(self, index: int) -> Tensor:
        """Return frame `index` like `frame`, but keep the time gain and any DC offset."""
        frame = self._scatter_to_elements(self._read_samples(index))
        if not self.is_consistency_checked:
            check_consistency(self.acquisition, frame)
            self.is_consistency_checked = bool(frame.any())
        if not self._compressor:
            return frame
        # Compression commutes with neither the time gain nor a truncated offset.
        frame = remove_time_gain(frame, self.time_gain)
        frame = self._compressor.compress_frame(self.acquisition, frame, self.is_harmonic)
        return frame * self.time_gain[:, None]

    @property
    def is_compressed(self) -> bool:
        """Whether the file stores a coded excitation, which is compressed on reading."""
        return self._compressor is not None

    def find_first_nonzero_frame(self, frame_indices: Iterable[int] | None = None) -> int | None:
        """Return the first of `frame_indices` (default: all) that is valid and not all zero.

        Return None if there is none among the first `_MAX_SEARCHED_FRAMES`.
        """
        if frame_indices is None:
            frame_indices = range(self.n_frames)
        for index in islice(frame_indices, _MAX_SEARCHED_FRAMES):
            with suppress(BadFrameError):
                if self._read_samples(index).any():
                    return index
        return None

    def check_frame_index(self, index: int) -> None:
        """Raise `InputError` unless 0 <= `index` < `n_frames`."""
        if not 0 <= index < self.n_frames:
            raise InputError(
                f"frame {index} does not exist: they run from 0 to {self.n_frames - 1}"
            )

    def compute_multistatic_gain(self) -> Tensor:
        """Return the scanner's time gain at each sample of the recovered window."""
        return compute_multistatic_gain(self.acquisition, self.time_gain)

    def calibration(self, index: int) -> Calibration | None:
        """Return the calibration that a result file stores for frame `index`, if any."""
        self.check_frame_index(index)
        if (
            not self.has_scan_value("trust")
            or np.isnan(self.source.scan_values["trust"][index]).any()
        ):
            return None
        names = filter(self.has_scan_value, (field.name for field in fields(Calibration)))
        values: dict[str, Any] = {
            name: np.float64(self.source.scan_values[name][index]) for name in names
        }
        # In a result without image gains, the trust is what scaled the image.
        return Calibration(**{"image_gains": values["trust"]} | values)

    @property
    def frame_period_s(self) -> float:
        """The mean time from one frame to the next; zero if the file has no transmit intervals."""
        if not self.has_scan_value("time_to_next_transmit"):
            return 0.0
        mean_interval_s = float(self.source.read_array("time_to_next_transmit").mean())
        return mean_interval_s * self.n_stored_transmits

    def has_scan_value(self, key: str) -> bool:
        """Return whether the source has a value for `key`."""
        return key in self.source.scan_values

    def read_per_transmit_array(self, key: str, *row_shape: int) -> Array:
        """Return scan value `key` for the selected transmits, as (transmit, *row_shape).

        A scalar applies to all transmits. A file with one transmit may omit the transmit axis.
        """
        values = self.source.read_array(key)
        shape = (self.n_stored_transmits, *row_shape)
        if values.size == 1 and not row_shape:
            values = np.full(shape, values.item())
        values = values[None] if (1, *values.shape) == shape else values
        check_shape(
            key, values.shape, shape, f"raw_data, read as {self.source.axes_description}, implies"
        )
        return values[self.transmit_indices]

    def read_effective_waveforms(self, key: str) -> Array:
        """Return waveforms `key` as (transmit, sample) at 250 MHz, compressed if `frame` is."""
        waveforms = self._read_waveforms(key)
        compressor = self._make_compressor(key) if self._compressor else None
        return compressor.compress_waveforms(waveforms) if compressor else waveforms

    @property
    def has_pulse_peak(self) -> bool:
        """Whether the file determines the time of the pulse peak."""
        return self.has_scan_value("t_peak") or self.has_scan_value("waveforms_two_way")

    def _read_waveforms(self, key: str) -> Array:
        waveforms = self.read_per_transmit_array(key, *self.source.read_array(key).shape[-1:])
        if waveforms.ndim != 2 or not waveforms.size or not np.isfinite(waveforms).all():
            raise InputError(f"{key} must hold finite values as (transmit, sample)")
        return waveforms

    def _make_compressor(self, key: str) -> PulseCompressor | None:
        nominal_peak_s = None
        if self.has_scan_value("t_peak"):
            nominal_peak_s = float(self.read_per_transmit_array("t_peak")[0])
        return PulseCompressor.from_waveform(self._read_waveforms(key)[0], nominal_peak_s)

    def _read_samples(self, index: int) -> Tensor:
        """Return frame `index` as (transmit, sample, receive channel), real or complex."""
        self.check_frame_index(index)
        sorted_indices, inverse_indices = np.unique(self.transmit_indices, return_inverse=True)
        try:
            stored = self.source.read_frame(index, sorted_indices.tolist())[inverse_indices]
        except OSError as error:
            if "filter" in str(error):  # HDF5's message for a chunk that does not decompress
                raise BadFrameError(f"frame {index} is damaged and cannot be read") from error
            raise InputError(f"reading frame {index} failed: {error}") from error
        if stored.dtype.kind == "c":
            stored = np.stack([stored.real, stored.imag], axis=-1)
        samples = to_signed_float(as_tensor(stored)).contiguous()
        if not samples.isfinite().all():
            if self.has_scan_value("valid") and not self.source.scan_values["valid"][index]:
                raise BadFrameError(f"frame {index} is marked invalid: it could not be recovered")
            raise BadFrameError(f"frame {index} contains non-finite samples (NaN or infinity)")
        return torch.view_as_complex(samples) if self.source.is_iq else samples

    def _scatter_to_elements(self, samples: Tensor) -> Tensor:
        if self._channel_elements is None:
            return samples
        element_indices = self._channel_elements[:, None].expand(samples.shape)
        return samples.new_zeros(self.acquisition.frame_shape).scatter_(2, element_indices, samples)

    def _detect_inactive_traces(self) -> NDArray[np.bool_]:
        """Return a (transmit, element) mask of traces that the scanner did not record.

        They are zero in the first, middle and last non-zero frames, on an element that has
        samples for some other transmit.
        """
        is_inactive = None
        n_frames = self.n_frames
        search_orders = range(n_frames), range(n_frames // 2, n_frames), range(n_frames - 1, -1, -1)
        for frame_indices in search_orders:
            index = self.find_first_nonzero_frame(frame_indices)
            if index is not None:
                frame = self._scatter_to_elements(self._read_samples(index))
                is_zero = artefacts.detect_zero_traces(frame)[:, 0].numpy()
                del frame  # release it before the next frame is read
                is_candidate = ~is_zero.all(axis=0) if is_inactive is None else is_inactive
                is_inactive = is_zero & is_candidate
            if is_inactive is None or not is_inactive.any():
                return np.zeros(self.acquisition.delays_s.shape, dtype=bool)
        assert is_inactive is not None
        return is_inactive

    def _count_elements(self, positions_m: Array) -> int:
        """Return the element count, after checking `positions_m` against the receiver axis."""
        shape = positions_m.shape
        n_receivers = self.source.shape[3]
        is_transposed = len(shape) == 2 and shape[0] == 3
        n_elements = shape[1] if is_transposed else max(shape[:1], default=0)
        check_shape(
            "probe_geometry", shape, (n_elements, 3), "it should be (element, xyz), that is"
        )
        if n_elements != n_receivers and not self.has_scan_value("rx_aperture_indices"):
            if n_elements in self.source.shape[1:3] and n_receivers != self.n_stored_transmits:
                hint = "are its axes swapped?"
            else:
                hint = "rx_aperture_indices must say which elements they are"
            raise InputError(
                f"probe_geometry has {n_elements} elements, but raw_data, read as "
                f"{self.source.axes_description}, has {n_receivers} receivers: {hint}"
            )
        return n_elements

    def _check_transmit_axis(self) -> None:
        delays_shape = self.source.read_array("t0_delays").shape
        if (
            self.n_stored_transmits not in delays_shape
            and delays_shape[:1] == self.source.shape[2:3]
        ):
            raise InputError(
                f"t0_delays has {delays_shape[0]} transmits, but raw_data, read as "
                f"{self.source.axes_description}, has {self.n_stored_transmits}: "
                "are its axes swapped?"
            )

    def _read_channel_elements(self, n_receivers: int, n_elements: int) -> Tensor | None:
        """Return the element index of each (transmit, channel), or None for the identity map."""
        if not self.has_scan_value("rx_aperture_indices"):
            return None
        elements = self.read_per_transmit_array("rx_aperture_indices", n_receivers)
        if (
            not np.isin(elements, np.arange(n_elements)).all()
            or not np.diff(np.sort(elements)).all()
        ):
            raise InputError(
                f"rx_aperture_indices must name one of the {n_elements} elements for each "
                "receiver, and none twice in a transmit; MATLAB files count from 1, others from 0"
            )
        return torch.from_numpy(elements).long()

    def _read_frequency_hz(self, key: str) -> float:
        """Return frequency `key`, common to the selected transmits, or zero if it is missing."""
        if not self.has_scan_value(key):
            return 0.0
        frequencies_hz = np.unique(self.read_per_transmit_array(key))
        if len(frequencies_hz) > 1:
            raise InputError(
                f"{key} differs between transmits, from {frequencies_hz[0]:g} to "
                f"{frequencies_hz[-1]:g} Hz: select transmits of one frequency with --transmits"
            )
        frequency_hz = float(frequencies_hz[0])
        if frequency_hz and not 1e4 <= frequency_hz < np.inf:
            raise InputError(f"{key} is {frequency_hz:g}, too low for Hz: is it in megahertz?")
        return frequency_hz

    def _estimate_normalised_frequency(self) -> float:
        """Return the centroid of the squared RF power spectrum, in cycles per sample."""
        index = self.find_first_nonzero_frame() or 0
        samples = artefacts.remove_narrowband_interference(self._read_samples(index)).double()
        power = torch.fft.rfft(samples, dim=1).abs().square().mean(dim=(0, 2))[1:]
        weights = power**2 + _ENERGY_EPSILON
        frequencies = torch.fft.rfftfreq(samples.shape[1]).double()[1:]
        return float(weights @ frequencies / weights.sum())

    def _estimate_pulse_peaks_and_gains(self) -> tuple[Array, Array]:
        """Return each transmit's pulse peak time in seconds, and its gain relative to the first.

        The peak is `t_peak`, or else the waveform's peak, or else zero (one period in zea files).
        """
        gains = np.ones(len(self.transmit_indices))
        relative_delays_s = np.zeros(len(self.transmit_indices))
        key = self._waveform_key
        if key:
            gains, relative_delays_s = pulses.estimate_relative_gains_and_delays(
                self._read_waveforms(key)
            )
            # The second harmonic is quadratic in the pulse, so inversion does not change it.
            gains = gains**2 if self.is_harmonic else gains
        if self.has_scan_value("t_peak"):
            stored_peaks_s = self.read_per_transmit_array("t_peak")
            return (
                stored_peaks_s if np.ptp(stored_peaks_s) else stored_peaks_s + relative_delays_s
            ), gains
        if self._compressor:
            return self._compressor.peak_s + relative_delays_s, gains
        if key == "waveforms_two_way":
            return pulses.compute_envelope_peak_s(
                self._read_waveforms(key)[0]
            ) + relative_delays_s, gains
        default_peak_s = 1 / self.center_frequency_hz if "zea" in self.source.format else 0.0
        return self.source.read_scalar("assumed_t_peak", default_peak_s) + relative_delays_s, gains

    def _read_transmit_intervals_s(self) -> Array | None:
        """Return the time from each selected transmit to the next, in the first frame."""
        if not self.has_scan_value("time_to_next_transmit"):
            return None
        intervals_s = np.resize(
            self.source.read_array("time_to_next_transmit"), self.n_stored_transmits
        )
        return np.diff(np.r_[0, intervals_s.cumsum()][self.transmit_indices], append=0)

    def _compute_lens_delay_s(self, speed_m_s: float) -> float:
        """Return the two-way delay of the lens, relative to a medium at `speed_m_s`."""
        thickness_m = self.source.read_scalar("lens_thickness", 0.0)
        lens_m_s = (
            self.source.read_scalar("lens_sound_speed", speed_m_s) if thickness_m else speed_m_s
        )
        if not (0 <= thickness_m < 0.1 and 100 <= lens_m_s <= 20000):
            raise InputError(
                f"a lens with lens_thickness {thickness_m:g} m and lens_sound_speed "
                f"{lens_m_s:g} m/s is implausible: is it in millimetres?"
            )
        return 2 * thickness_m * (1 / lens_m_s - 1 / speed_m_s)

    def _read_time_gain(self) -> Tensor:
        if not self.has_scan_value("tgc_gain_curve"):
            return torch.ones(self.acquisition.n_samples, dtype=torch.float32)
        gain = torch.from_numpy(self.source.read_array("tgc_gain_curve"))
        return validate_time_gain("tgc_gain_curve", gain, self.acquisition.n_samples)
