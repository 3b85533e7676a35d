"""Estimating an unstated pulse delay from the focus of bright targets.

The calibration search needs more measurements than pixels to detect such a delay. A few plane waves
on a wide array have no such redundancy, but there the defocus of a bright target reveals it.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import compute_ray_geometry, is_matrix_array
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.ray.delay_and_sum import DelayAndSum
from dbrefocus.engine.operators.ray.paths import Paths
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.kernels import Kernels

_DEPTH_ZONE_COUNT = 8  # each contributes at most one target
_MIN_TARGET_COUNT = 3
_MIN_RELATIVE_TARGET_AMPLITUDE = 0.1  # relative to the brightest target
_RELATIVE_BACKGROUND_FLOOR = 1e-3  # likewise; a noiseless simulation has no background
#: A coarse image suffices to locate the targets, since each is then refocused on a patch around it.
_PIXELS_PER_WAVELENGTH = 1.0
_OPERATOR_TOLERANCE = 0.01
_PATCH_RADIUS_WAVELENGTHS = 1.5
_COARSE_DELAY_STRIDE = 6  # the first pass tries one delay in three periods
#: The required gains in peak power: of the geometric mean over the targets, and of every target.
_MIN_MEAN_GAIN = 1.5
_MIN_TARGET_GAIN = 1.05


def estimate_autofocus_calibration(
    acquisition: Acquisition, frame: Tensor, kernels: Kernels
) -> Calibration:
    """Return the nominal calibration, with the pulse delay that focuses the targets in `frame`."""
    delay_s = acquisition.pulse_delay_s + _estimate_extra_delay_s(acquisition, frame, kernels)
    return replace(Calibration.from_acquisition(acquisition), pulse_delay_s=delay_s)


def _estimate_extra_delay_s(acquisition: Acquisition, frame: Tensor, kernels: Kernels) -> float:
    """Return the pulse delay in excess of `acquisition.pulse_delay_s`.

    It is zero unless it sharpens every target, and by more than any other speed of sound does.
    """
    multistatic = acquisition.to_multistatic()
    end_s = multistatic.start_times_s[0] + multistatic.n_samples / multistatic.sampling_frequency_hz
    # The targets of a matrix array need not lie in the image plane.
    if is_matrix_array(acquisition) or end_s <= 0:
        return 0.0
    encoding = Encoding(acquisition, kernels)
    beamformer = DelayAndSum(encoding.multistatic, kernels)
    spectra = beamformer.compute_pair_spectra(encoding.adjoint(frame.to(kernels.device))[None])
    grid = ImageGrid.from_acquisition(encoding.multistatic, _PIXELS_PER_WAVELENGTH)
    paths = beamformer.build_paths(grid, Calibration.from_acquisition(acquisition), apodize=True)
    envelope = beamformer.build_operator(paths, _OPERATOR_TOLERANCE).adjoint(spectra)[0].abs().cpu()
    y_m = acquisition.element_positions_m[:, 1].mean()
    targets_m = _locate_targets_m(grid, y_m, envelope.where(grid.inside, torch.nan))
    if len(targets_m) < _MIN_TARGET_COUNT:
        return 0.0
    compute_gains = partial(_compute_focus_gains, acquisition, beamformer, spectra, targets_m)

    period_s = 1 / acquisition.demodulation_frequency_hz
    delays_s = torch.arange(0, 24.1, 0.5, dtype=torch.float64) * period_s
    coarse_delays_s = delays_s[::_COARSE_DELAY_STRIDE]
    coarse_gains = compute_gains(coarse_delays_s, torch.ones_like(coarse_delays_s))
    if coarse_gains.log().mean(dim=1).exp().max() < _MIN_MEAN_GAIN**0.5:
        return 0.0

    # Each trial changes either the delay or the speed. If a speed is best, the delay is zero.
    speed_ratios = torch.linspace(0.93, 1.07, 29, dtype=torch.float64)
    trial_delays_s = torch.cat([delays_s, torch.zeros_like(speed_ratios)])
    gains = compute_gains(trial_delays_s, torch.cat([torch.ones_like(delays_s), speed_ratios]))
    mean_gains = gains.log().mean(dim=1).exp()
    best = int(mean_gains.argmax())
    is_significant = mean_gains[best] > _MIN_MEAN_GAIN and gains[best].min() > _MIN_TARGET_GAIN
    return float(trial_delays_s[best]) if is_significant else 0.0


def _compute_focus_gains(
    acquisition: Acquisition,
    beamformer: DelayAndSum,
    spectra: Tensor,
    targets_m: Tensor,
    extra_delays_s: Tensor,
    speed_ratios: Tensor,
) -> Tensor:
    """Return each target's peak power relative to that in the first trial, as (trial, target).

    Args:
        spectra: From `beamformer.compute_pair_spectra`.
        targets_m: (target, xyz) under the nominal medium. Each trial shifts them in depth.
        extra_delays_s: (trial,), added to the nominal pulse delay.
        speed_ratios: (trial,), factors on the nominal speed of sound.
    """
    speed_m_s = acquisition.sound_speed_m_s
    period_s = 1 / acquisition.demodulation_frequency_hz
    centre_z_m = torch.from_numpy(acquisition.element_positions_m).mean(dim=0)[2]
    offsets = torch.linspace(-1, 1, 9, dtype=torch.float64)
    unit_patch = torch.cartesian_prod(offsets, offsets.new_zeros(1), offsets)
    patch_m = unit_patch * _PATCH_RADIUS_WAVELENGTHS * speed_m_s * period_s

    trial_count = len(extra_delays_s)
    extra_delays_s = extra_delays_s[:, None, None]
    speed_ratios = speed_ratios[:, None, None]
    # (trial, target, patch pixel, xyz)
    pixels_m = (targets_m[:, None] + patch_m).repeat(trial_count, 1, 1, 1)
    pixels_m[..., 2] = (pixels_m[..., 2] - centre_z_m) * speed_ratios + centre_z_m
    pixels_m[..., 2] -= extra_delays_s * speed_m_s / 2
    positions_m = pixels_m.flatten(1, 2).to(spectra.device, torch.float32)

    # Express each trial as path lengths at the nominal speed, by changing `distance_m` in place.
    distance_m, cosine = compute_ray_geometry(acquisition, positions_m.flatten(0, 1))
    distance_by_trial_m = distance_m.T.view(trial_count, -1, len(distance_m))
    distance_by_trial_m.div_(speed_ratios.to(positions_m))
    delay_path_m = (acquisition.pulse_delay_s + extra_delays_s) * speed_m_s / 2
    distance_by_trial_m += delay_path_m.to(positions_m)

    apodization = beamformer.compute_apodization(cosine)
    apodization.div_(apodization.sum(dim=0).clamp(min=1))
    pixel_indices = torch.arange(apodization.shape[1], device=apodization.device)[None]
    paths = Paths(pixel_indices, distance_m, apodization, positions_m)
    envelope = beamformer.build_pairwise_operator(paths).adjoint(spectra).abs().cpu()
    peaks = envelope.view(pixels_m.shape[:3]).amax(dim=2) + DIVISION_EPSILON
    return (peaks / peaks[0]) ** 2


def _locate_targets_m(grid: ImageGrid, y_m: float, envelope: Tensor) -> Tensor:
    """Return (target, xyz): the brightest pixel of each row that is a local maximum in depth.

    `envelope` is (row, column), with NaN outside the field of view.
    """
    row_peaks, peak_columns = envelope.nan_to_num().max(dim=1)
    # Apply a time gain, so that the near targets do not mask the far ones.
    row_medians = envelope.nanmedian(dim=1).values.nan_to_num()
    background = row_medians + _RELATIVE_BACKGROUND_FLOOR * row_peaks.max() + DIVISION_EPSILON
    row_indices = np.arange(len(row_peaks))
    log_slope = np.polyfit(row_indices, background.log().numpy(), 1)[0]
    row_peaks = row_peaks * torch.from_numpy(np.exp(max(-log_slope, 0) * row_indices))

    radius = max(len(row_peaks) // _DEPTH_ZONE_COUNT // 2, 1)
    local_maxima = torch.nn.functional.max_pool1d(row_peaks[None], 2 * radius + 1, 1, radius)[0]
    is_bright = row_peaks > _MIN_RELATIVE_TARGET_AMPLITUDE * row_peaks.max()
    is_target = (row_peaks == local_maxima) & is_bright
    first_row = radius // 2
    rows = is_target[first_row:].nonzero()[:_DEPTH_ZONE_COUNT, 0] + first_row
    x_m = grid.x_m[peak_columns[rows]]
    return torch.stack([x_m, torch.full_like(x_m, y_m), grid.z_m[rows]], dim=1)
