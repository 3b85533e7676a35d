"""Delay-and-sum of multistatic data on a grid, through patches wherever those are cheaper."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import (
    compute_directivity,
    compute_ray_geometry,
    is_mirror_symmetric,
)
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.fourier import FourierTransform, find_fast_fft_length
from dbrefocus.engine.operators.ray.aberration import compute_distortion
from dbrefocus.engine.operators.ray.pairwise import PairwiseOperator
from dbrefocus.engine.operators.ray.patches.operator import PatchOperator
from dbrefocus.engine.operators.ray.patches.partition import choose_multistatic_partition
from dbrefocus.engine.operators.ray.paths import (
    SYMMETRY_TOLERANCE_WAVELENGTHS,
    BasebandSampling,
    Paths,
)
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.engine.runtime.workspace import make_cache_sized_slices
from dbrefocus.engine.tensors.pairs import sum_reciprocal_pairs
from dbrefocus.kernels import Kernels
from dbrefocus.kernels.table import build_pair_indices, count_pairs

#: The fraction of a one-way path's power that patches may miss. Interpolation errs about as much.
DEFAULT_PATCH_TOLERANCE = 1e-4
#: Below this aberration gain a path's phase is unreliable, so its weight is reduced.
_MIN_RELIABLE_GAIN = 0.5
_MIN_PEAK_WEIGHT = 0.1  # the floor of the apodization's normalisation at each pixel
#: The range of frequencies that are summed, relative to the carrier.
_MIN_FREQUENCY_RATIO = 0.2
_MAX_FREQUENCY_RATIO = 2.5
_SAMPLES_PER_PERIOD = 4  # in the kernels' traces
#: Patches are fitted for a Gaussian pulse spectrum with this −6 dB bandwidth and this floor.
_PULSE_FRACTIONAL_BANDWIDTH = 1.0
_PULSE_SPECTRUM_FLOOR = 0.03
#: The width of the roll-off at each edge of the band, over the carrier or the band if narrower.
#: A sharp edge spreads a bright echo over every depth. At 0.15, the image of bandpass RF that
#: fills its Nyquist zone differs from that of IQ data by −24 dB, and at 0.07 by −36 dB.
_ROLL_OFF_FRACTION = 0.08
#: Zero padding on each side of the record, in complex samples and in carrier periods. It holds the
#: band filter's response to the first and last samples, which would wrap around to the other end.
#: A ring-down is over 60 dB down there; with no such padding, an impulse is 0 to 14 dB down.
_MIN_PADDING_SAMPLES = 14
_MIN_PADDING_PERIODS = 7


class DelayAndSum:
    """Converts multistatic frames to pair spectra, and builds operators whose adjoint focuses them.

    Only construction and the `build_…` methods read tensor values on the host.
    """

    def __init__(self, multistatic: Acquisition, kernels: Kernels) -> None:
        self.multistatic = multistatic
        self._kernels = kernels
        padding_samples = max(
            _MIN_PADDING_SAMPLES * (1 if multistatic.is_iq else 2),
            math.ceil(_MIN_PADDING_PERIODS * multistatic.period_samples),
        )
        fft_length = find_fast_fft_length(multistatic.n_samples + 2 * padding_samples)
        fourier = FourierTransform(multistatic, fft_length, kernels)
        self._fourier = fourier

        frequencies_hz, bins = fourier.frequencies_hz.sort()
        carrier_hz = multistatic.demodulation_frequency_hz
        #: Bandpass RF may be aliased in mirror image, and then holds the negative frequencies.
        self.is_mirrored = not multistatic.is_iq and bool(frequencies_hz[0] < 0)
        ratio = frequencies_hz / carrier_hz * (-1 if self.is_mirrored else 1)
        is_in_band = (ratio > _MIN_FREQUENCY_RATIO) & (ratio < _MAX_FREQUENCY_RATIO)
        offset_half_widths = (ratio[is_in_band] - 1) / (_PULSE_FRACTIONAL_BANDWIDTH / 2)
        pulse_spectrum = (0.5 ** (offset_half_widths**2)).clamp(min=_PULSE_SPECTRUM_FLOOR)
        self._band = Band(
            bins=bins[is_in_band].to(kernels.device),
            frequencies_hz=frequencies_hz[is_in_band],
            pulse_spectrum=pulse_spectrum.to(kernels.device, torch.float32),
            requested_trace_rate_hz=_SAMPLES_PER_PERIOD * carrier_hz,
        )
        #: (bin,), on the CPU: the frequencies of `compute_pair_spectra`.
        self.frequencies_hz = self._band.frequencies_hz

        lead_s = (fourier.length - multistatic.n_samples) // 2 / multistatic.sampling_frequency_hz
        start_s = float(multistatic.start_times_s[0]) - lead_s
        self._sampling = BasebandSampling(multistatic, self._band, fourier.bin_width_hz, start_s)
        scale = fourier.bins_per_frequency / math.sqrt(fourier.length)
        window = _make_band_window(len(self._band.bins), carrier_hz / fourier.bin_width_hz)
        self._gain = (scale * window).to(self._band.pulse_spectrum)
        check_memory("imaging", 8 * multistatic.n_elements**2 * len(self._band.bins))

    def compute_pair_spectra(
        self, frames: Tensor, responses: Tensor | None = None, is_two_sided: bool = False
    ) -> Tensor:
        """Return the spectra (batch, pair, bin) that `form_images` focuses.

        Args:
            frames: (batch, element, sample, receiver).
            responses: From `compute_element_responses`; they are compensated.
            is_two_sided: The kernels weight (t, r) and (r, t) equally, so by default those are
                summed. Pass True for paths that list each element twice, as a transmitter and then
                as a receiver, to weight them separately.
        """
        spectra = self._fourier.compute_spectrum(frames, self._band.bins)
        if responses is not None:
            spectra.mul_(responses.conj()[:, :, None]).mul_(responses.conj()[:, None])
        if not is_two_sided:
            return sum_reciprocal_pairs(spectra)
        element_count = frames.shape[-1]
        pair_count = count_pairs(2 * element_count)
        pair_spectra = spectra.new_zeros(len(frames), pair_count, spectra.shape[1])
        pair_indices = build_pair_indices(2 * element_count, frames.device)
        pair_spectra[:, pair_indices[:element_count, element_count:]] = spectra.movedim(1, 3)
        return pair_spectra

    def compute_element_responses(self, calibration: Calibration) -> Tensor | None:
        """Return (bin, element): the elements' delays and polarities; None if those are ideal."""
        polarity = calibration.polarity
        phase_only = replace(calibration, transmit_gains=polarity, receive_gains=polarity)
        if phase_only.has_ideal_elements:
            return None
        return phase_only.compute_element_responses(self.frequencies_hz, self._kernels.device)[0]

    def build_operator(
        self, paths: Paths, tolerance: float = DEFAULT_PATCH_TOLERANCE
    ) -> PatchOperator | PairwiseOperator:
        """Return patches fitted to `tolerance`, or the exact operator if they save too little."""
        partition = choose_multistatic_partition(paths, self._sampling)
        if partition is None:
            return self.build_pairwise_operator(paths)
        return PatchOperator(self._kernels, paths, self._sampling, partition, tolerance, self._gain)

    def build_pairwise_operator(self, paths: Paths) -> PairwiseOperator:
        """Return the exact operator for `paths`."""
        return PairwiseOperator(self._kernels, paths, self._sampling, self._gain)

    def form_images(self, operator: PatchOperator | PairwiseOperator, spectra: Tensor) -> Tensor:
        """Return complex images (batch, row, column) from `spectra` (batch, pair, bin)."""
        images = operator.adjoint(spectra)
        return images.conj().resolve_conj() if self.is_mirrored else images

    def compute_apodization(self, cosine: Tensor) -> Tensor:
        """Return weights that fall with obliquity, for the obliquity `cosine` (element, pixel)."""
        directivity = compute_directivity(self.multistatic, cosine, self.multistatic.wavelength_m)
        weight = directivity.clamp_(min=0).mul_(cosine**2)
        return weight.div_(weight.amax(dim=0).clamp(min=_MIN_PEAK_WEIGHT))

    def build_paths(
        self, grid: ImageGrid, calibration: Calibration, apodize: bool, use_symmetry: bool = True
    ) -> Paths:
        """Return the paths to the pixels of `grid`.

        Args:
            grid: The display grid.
            calibration: Gives the speed of sound, the pulse delay and the slowness map.
            apodize: Whether to weight the paths by `compute_apodization`.
            use_symmetry: Whether to tabulate only half of the image, if the array and the grid are
                mirror symmetric and there is no slowness map.
        """
        multistatic = self.multistatic
        device = self._kernels.device
        speed_m_s = multistatic.sound_speed_m_s
        x_m, y_m, _ = multistatic.element_positions_m.T
        tolerance_m = SYMMETRY_TOLERANCE_WAVELENGTHS * multistatic.wavelength_m
        centre_m = float(x_m.min() + x_m.max()) / 2
        has_mirrored_half = (
            use_symmetry
            and not calibration.has_aberration
            and is_mirror_symmetric(multistatic, tolerance_m)
            and grid.is_mirror_symmetric(centre_m, tolerance_m)
        )
        pixel_indices = grid.compute_pixel_indices(has_mirrored_half).to(device)
        pixel_count = pixel_indices.shape[1]
        check_memory("imaging", 48 * multistatic.n_elements * pixel_count)

        grid_m = grid.compute_positions_m(y_m.mean()).to(device)
        positions_m = grid_m.flatten(0, 1)[pixel_indices[0]].float()
        distances_m = positions_m.new_ones(pixel_count, multistatic.n_elements)
        amplitudes = positions_m.new_ones(pixel_count, multistatic.n_elements)
        for chunk in make_cache_sized_slices(pixel_count, 3 * amplitudes.nbytes, device):
            distance_m, cosine = compute_ray_geometry(multistatic, positions_m[chunk])
            distance_m *= speed_m_s / calibration.sound_speed_m_s
            distances_m[chunk] = distance_m.T.add_(calibration.pulse_delay_s / 2 * speed_m_s)
            if apodize:
                amplitudes[chunk] = self.compute_apodization(cosine).T
        paths = Paths(pixel_indices, distances_m.T, amplitudes.T, grid_m)
        if not calibration.has_aberration:
            return paths

        distortion = compute_distortion(multistatic, calibration, positions_m, paths.amplitude)
        paths.distance_m.add_(distortion.delay_s, alpha=speed_m_s)
        # Use only the gain's phase, or a region in a body wall's shadow would be attenuated twice.
        gain = distortion.gain / distortion.gain.abs().clamp(min=_MIN_RELIABLE_GAIN)
        if self.is_mirrored:
            gain = gain.conj()
        return replace(paths, amplitude=paths.amplitude * gain)


def _make_band_window(bin_count: int, carrier_bins: float) -> Tensor:
    """Return (bin,): one, with a raised-cosine roll-off to zero at both edges."""
    position = torch.arange(bin_count, dtype=torch.float64) + 0.5
    edge_distance = position.minimum(bin_count - position)
    rise = edge_distance / (_ROLL_OFF_FRACTION * min(carrier_bins, bin_count))
    return (rise.clamp(max=1) * (math.pi / 2)).sin() ** 2
