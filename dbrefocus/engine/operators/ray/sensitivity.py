"""The energy and arrival time of each pixel's echo, which give the diagonal of (HG)ᴴW(HG)."""

import math

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.geometry import compute_carrier_phasor
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.interface import PixelGrid
from dbrefocus.engine.operators.ray.field_of_view import FieldOfView
from dbrefocus.engine.runtime.workspace import make_cache_sized_slices
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power

#: Frequencies at which the transmitted field is computed. With 8, a grating lobe was 10 dB too low.
_FREQUENCY_COUNT = 12
#: This fraction of every echo counts as recorded, even if the record ends first. Too low a
#: precision makes the solver overshoot: at 0.1, noiseless hearts took twice the iterations to reach
#: 0.999.
_MIN_RECORDED_FRACTION = 0.5
#: The echo statistics are computed on a lattice with these strides, and interpolated.
_LATTICE_ROW_STRIDE = 6
_LATTICE_COLUMN_STRIDE = 2


class Sensitivity:
    """Maps (row, column) of the energy of each pixel's echo, and of when it arrives.

    An echo starts sharply and decays slowly. Its power is modelled as two constant segments, from
    its start to its mean time and from there to its end, with the true mean and variance.
    """

    def __init__(self, encoding: Encoding, band: Band, field_of_view: FieldOfView) -> None:
        to_image = field_of_view.to_image
        sample_count = encoding.acquisition.n_samples
        receive_power = torch.linalg.vector_norm(field_of_view.amplitude, dim=0) ** 2
        pulse_energy = float((band.pulse_spectrum**2).sum())
        intensity, mean_sample, rise_samples, fall_samples = _interpolate_echo_statistics(
            encoding, band, field_of_view
        )

        start_sample = (mean_sample - rise_samples).floor()
        end_sample = (mean_sample + fall_samples).ceil()
        segment_edges = torch.stack([start_sample, mean_sample.round(), end_sample])
        segment_lengths = segment_edges.diff(dim=0).clamp(min=1)
        energy_fractions = torch.stack([fall_samples, rise_samples]) / (rise_samples + fall_samples)
        powers = intensity * receive_power * pulse_energy * energy_fractions / segment_lengths
        edge_maps = torch.stack([to_image(edge) for edge in segment_edges.long()])
        self._segment_edges = edge_maps.clamp(0, sample_count)  # (3, row, column)
        self._segment_powers = torch.stack([to_image(power) for power in powers])
        self._min_recorded_energy = to_image(
            _MIN_RECORDED_FRACTION * intensity * receive_power * pulse_energy
        )

        obliquity_cosine = to_image(field_of_view.obliquity_cosine)
        receive_energy = to_image(receive_power * pulse_energy)
        self.grid = PixelGrid(
            positions_m=field_of_view.grid_m,
            field_of_view_mask=obliquity_cosine > 0,
            obliquity_cosine=obliquity_cosine,
            echo_energy=to_image(receive_power**2 * pulse_energy),
            receive_energy=receive_energy,
            echo_sample_indices=edge_maps[1].clamp(0, sample_count - 1),
            transmit_uniformity=_compute_uniformity(to_image(intensity), receive_energy),
        )

    def compute_normal_diagonal(self, variance_by_depth: Tensor) -> Tensor:
        """Return the diagonal of (HG)ᴴW(HG) as (row, column), for W = 1 / `variance_by_depth`."""
        precision = 1 / variance_by_depth.double()
        cumulative_precision = torch.nn.functional.pad(precision.cumsum(0), (1, 0))
        segment_precisions = cumulative_precision.take(self._segment_edges).diff(dim=0).float()
        rising_term, falling_term = segment_precisions.mul_(self._segment_powers)
        floor = self._min_recorded_energy / self.grid.sample_at_echo_times(variance_by_depth)
        return rising_term.add_(falling_term).maximum(floor)


def _compute_uniformity(intensity: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted squared mean of `intensity` over its mean square, averaged over rows."""
    total_weight, first_moment, second_moment = (
        (weights.double() * intensity**order).sum(dim=1) for order in range(3)
    )
    return (first_moment**2 / (total_weight * second_moment)).nanmean().nan_to_num(1).float()


def _interpolate_echo_statistics(
    encoding: Encoding, band: Band, field_of_view: FieldOfView
) -> Tensor:
    """Return (4, half, pixel): `_compute_echo_statistics`, interpolated from a lattice.

    Pixels in the first row of cells, or without four lattice points around them, are exact.
    """
    row_count, column_count = field_of_view.shape
    # `unravel_index` would import SymPy, which takes longer than a frame.
    rows = field_of_view.pixel_indices[0] // column_count
    columns = field_of_view.pixel_indices[0] % column_count
    cell_rows = rows // _LATTICE_ROW_STRIDE * _LATTICE_ROW_STRIDE
    cell_columns = columns // _LATTICE_COLUMN_STRIDE * _LATTICE_COLUMN_STRIDE

    path_indices = torch.arange(len(rows), device=rows.device)
    padded_shape = row_count + _LATTICE_ROW_STRIDE, column_count + _LATTICE_COLUMN_STRIDE
    path_index_map = rows.new_full(padded_shape, -1)
    path_index_map[rows, columns] = path_indices
    corners = torch.stack(
        [
            path_index_map[cell_rows + row_offset, cell_columns + column_offset]
            for row_offset in (0, _LATTICE_ROW_STRIDE)
            for column_offset in (0, _LATTICE_COLUMN_STRIDE)
        ]
    )
    is_interpolated = (corners >= 0).all(dim=0) & (cell_rows > 0)
    corners = corners.where(is_interpolated, path_indices)

    is_computed = torch.zeros_like(path_indices, dtype=torch.bool)
    is_computed.index_fill_(0, corners.flatten(), True)
    subset = field_of_view.select_pixels(is_computed.nonzero()[:, 0])
    statistics = torch.stack(_compute_echo_statistics(encoding, band, subset))
    subset_corners = (is_computed.cumsum(0) - 1)[corners]
    top_left, top_right, bottom_left, bottom_right = statistics[..., subset_corners].unbind(2)
    row_fraction = ((rows - cell_rows) / _LATTICE_ROW_STRIDE).to(top_left)
    column_fraction = ((columns - cell_columns) / _LATTICE_COLUMN_STRIDE).to(top_left)
    top = top_left.lerp(top_right, column_fraction)
    bottom = bottom_left.lerp(bottom_right, column_fraction)
    return top.lerp_(bottom, row_fraction)


def _compute_echo_statistics(
    encoding: Encoding, band: Band, field_of_view: FieldOfView
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the transmit intensity, and the echo's mean sample, rise length and fall length.

    Each is (half, pixel). The intensity is summed over transmits. The echo starts the rise length
    before its mean sample and ends the fall length after it. All times here are in samples.
    """
    rate_hz = encoding.acquisition.sampling_frequency_hz
    delay_s = field_of_view.distance_m / encoding.acquisition.sound_speed_m_s
    delays = ((delay_s - encoding.multistatic.start_times_s[0] / 2) * rate_hz).float()
    power_fractions = field_of_view.amplitude**2 / (field_of_view.amplitude**2).sum(dim=0)
    mean_delay = (delays * power_fractions).sum(dim=0)
    delays -= mean_delay

    moments = _compute_transmit_moments(encoding, band, field_of_view, delays)
    intensity = moments[0]
    transmit_mean, transmit_mean_square = moments[1:] / (intensity + DIVISION_EPSILON)
    transmit_variance = (transmit_mean_square - transmit_mean**2).clamp(min=0)
    receive_variance = (delays**2 * power_fractions).sum(dim=0)
    pulse_variance = (rate_hz / band.rms_width_hz / 8) ** 2
    variance = transmit_variance + receive_variance + pulse_variance

    # How far each part can precede its mean. A uniform distribution extends √(3·variance).
    receive_lead = -delays.amin(dim=0)
    max_transmit_lead = transmit_mean + receive_lead + encoding.delay_span_samples
    transmit_lead = max_transmit_lead.minimum((3 * transmit_variance).sqrt()).clamp(min=0)
    total_lead = receive_lead + transmit_lead + math.sqrt(3 * pulse_variance)
    rise_samples = total_lead.minimum((3 * variance).sqrt())
    fall_samples = 3 * variance / rise_samples
    mean_sample = 2 * mean_delay + transmit_mean + encoding.mean_lag_samples
    return intensity, mean_sample, rise_samples, fall_samples


def _compute_transmit_moments(
    encoding: Encoding, band: Band, field_of_view: FieldOfView, delay_samples: Tensor
) -> Tensor:
    """Return (3, half, pixel): the moments of order 0 to 2 in time of the transmitted power.

    By Parseval's theorem, they follow from the field with each path weighted by its delay.
    `delay_samples` (element, pixel) is relative to each pixel's mean.
    """
    acquisition = encoding.acquisition
    device = encoding.kernels.device
    distance_m = field_of_view.distance_m
    amplitude = field_of_view.amplitude
    half_count, pixel_count = field_of_view.pixel_indices.shape
    lag_samples = encoding.lags_s * acquisition.sampling_frequency_hz - encoding.mean_lag_samples

    def stack_halves(matrix: Tensor) -> Tensor:
        return torch.cat([matrix, matrix.flip(2)])[:half_count].to(device, torch.cfloat)

    moments = amplitude.new_zeros(3, half_count, pixel_count)
    chunks = make_cache_sized_slices(pixel_count, 6 * distance_m.nbytes, device)
    for frequency_hz, weight in band.sample_frequencies(_FREQUENCY_COUNT):
        wavelength_m = acquisition.sound_speed_m_s / frequency_hz
        encoding_matrix = encoding.compute_matrix(torch.tensor([frequency_hz], dtype=torch.float64))
        matrix = stack_halves(encoding_matrix)
        lag_weighted_matrix = stack_halves(encoding_matrix * lag_samples)
        for chunk in chunks:
            phasors = compute_carrier_phasor(
                distance_m[:, chunk], wavelength_m, amplitude[:, chunk]
            )
            field = matrix @ phasors
            time_weighted_field = lag_weighted_matrix @ phasors
            time_weighted_field.add_(matrix @ phasors.mul_(delay_samples[:, chunk]))
            terms = (
                compute_power(field),
                (field.conj() * time_weighted_field).real,
                compute_power(time_weighted_field),
            )
            for moment, term in zip(moments, terms, strict=True):
                moment[:, chunk] += weight * term.sum(dim=1)
    return moments
