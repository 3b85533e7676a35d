"""Recovering the differences within an ensemble of frames, all through one linear operator."""

from collections import deque
from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.noise import divide_by_scale, estimate_noise
from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.posterior.sampling import Posterior
from dbrefocus.engine.wave.solver.fit import FrameFitter, estimate_progress_fraction

_OUTPUT_BATCH_SIZE = 2  # frames that are converted to multistatic data together


def recover_ensemble_differences(
    forward_model: ForwardModel,
    frames: Tensor,
    iteration_count: int | None,
    progress: ProgressCallback,
) -> Tensor:
    """Return multistatic data for each frame's difference from the mean of `frames`.

    `frames` is (frame, transmit, sample, receiver). Σ, W and every step length are fitted to all
    the differences together. So Σ describes only the moving scatterers, and none of their echo is
    attributed to static tissue, however bright.
    """
    encoding = forward_model.encoding
    forward_model = forward_model.with_calibration(
        replace(forward_model.calibration, layering=0.0, largest_shift_s=0.0)
    )
    differences = encoding.apply_receive_mask(frames - frames.mean(dim=0))
    # The first difference determines the noise and the mismatch, so put the strongest there.
    strongest_index = int(differences.flatten(1).norm(dim=1).argmax())
    differences = differences.roll(-strongest_index, dims=0)
    noise = estimate_noise(encoding, differences[0])
    if not noise.noise_variance.any():  # a difference of pure noise has no band to estimate it by
        frame_noise = estimate_noise(encoding, frames[strongest_index])
        noise_variance = frame_noise.noise_variance * (frame_noise.scale / noise.scale) ** 2
        noise = replace(noise, noise_variance=noise_variance)
    differences = divide_by_scale(differences, noise.scale)
    raw_frame = encoding.apply_receive_mask(frames[strongest_index])
    measurement = Measurement(differences[0], noise, raw_frame, encoding)

    def report_progress(completed_count: float) -> None:
        progress(estimate_progress_fraction(completed_count, iteration_count))

    fitter = FrameFitter(forward_model, measurement, ensemble=differences)
    deque(fitter.run_iterations(iteration_count, report_progress), maxlen=0)
    posterior = Posterior(forward_model, measurement, fitter.current_fit)
    batches = zip(
        differences.split(_OUTPUT_BATCH_SIZE), fitter.images.split(_OUTPUT_BATCH_SIZE), strict=True
    )
    recovered = torch.cat([posterior.compute_mean(batch, images) for batch, images in batches])
    return recovered.mul_(noise.scale).roll(strongest_index, dims=0)
