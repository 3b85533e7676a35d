"""From a fitted reflectivity to multistatic data: the posterior mean and posterior samples."""

from dataclasses import replace

import torch
from torch import Tensor

from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.noise import draw_noise
from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.engine.runtime.stages import time_stage
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.forward.weighting import compensate_missing_data
from dbrefocus.engine.wave.posterior.unmodelled import MaskedUnmodelledEcho, UnmodelledEcho
from dbrefocus.engine.wave.solver.fit import FrameFit
from dbrefocus.engine.wave.solver.iteration import Solver

_MIN_UNSTRUCTURED_FRACTION = 0.1  # of the residual; it bounds the correction for `layering`


class Posterior:
    """The posterior of the multistatic data Gρ + e, given the `fit` of `measurement`.

    Results are in the measurement's normalised units. Nothing here reads a value on the host.
    """

    @time_stage("output")
    def __init__(
        self, forward_model: ForwardModel, measurement: Measurement, fit: FrameFit
    ) -> None:
        self._forward_model = forward_model
        encoding = forward_model.encoding
        # A clipped value may constrain this frame, but a simulated frame has only unclipped values.
        weights = forward_model.compute_data_weights(measurement, fit.residual)
        unclipped_weights = forward_model.compute_data_weights(measurement)
        self._fit = replace(fit, weighting=replace(fit.weighting, weights=unclipped_weights))

        scattered, residuals = self._scatter_images(
            fit.compute_motion_compensated_frame(forward_model, measurement)[None], fit.image[None]
        )
        #: Gρ as (band bin, element, receiver).
        self.scattered_spectra = scattered[0]
        if component := forward_model.toeplitz_component:
            toeplitz_spectra, toeplitz_frame = component(residuals[0] * weights)
            scattered = scattered + toeplitz_spectra
            residuals = residuals - toeplitz_frame

        echo_type = MaskedUnmodelledEcho if encoding.partial_aperture_decoder else UnmodelledEcho
        self._unmodelled_echo = echo_type(
            encoding,
            residual=compensate_missing_data(residuals[0], weights),
            noise=measurement.noise_variance,
            reciprocal_gains=forward_model.reciprocal_gains,
        )
        spectra = self._add_unmodelled_echo(scattered, residuals.mul_(weights))
        #: The posterior mean, as (element, sample, receiver).
        self.mean = self._compute_signal(spectra)[0]

    def compute_mean(self, frames: Tensor, images: Tensor) -> Tensor:
        """Return (batch, element, sample, receiver) for other `frames` and their fitted `images`.

        It applies the linear map of `mean`, without motion or the Toeplitz component.
        """
        return self._compute_signal(self._recover_spectra(frames, images))

    def draw_errors(
        self, sample_count: int, generator: torch.Generator, progress: ProgressCallback
    ) -> Tensor:
        """Return `sample_count` posterior samples minus the mean, stacked on the first axis.

        Each is a draw from the prior, minus what the same solver recovers from a noisy measurement
        of that draw. The error of stopping after `fit.iteration_count` is therefore included.
        """
        forward_model = self._forward_model
        encoding = forward_model.encoding
        fit = self._fit
        shape = (sample_count, *fit.image.shape)
        images = torch.randn(
            shape, dtype=torch.cfloat, device=generator.device, generator=generator
        )
        images *= fit.variance.sqrt()
        unmodelled = self._draw_unmodelled_spectra(sample_count, generator)
        # He + noise: the part of each simulated frame that its image does not produce.
        perturbations = encoding.fourier.compute_signal(
            encoding.kernels.matmul(encoding.matrix, unmodelled), encoding.acquisition.n_samples
        )
        perturbations += draw_noise(perturbations, fit.weighting.noise, generator)
        solver = Solver(
            forward_model,
            perturbations + forward_model.operator.forward(images * forward_model.image_gains),
            fit.weighting,
        )
        solver.variance = fit.variance
        for completed_count in range(1, fit.iteration_count + 1):
            solver.step()
            progress(completed_count / fit.iteration_count)
        with time_stage("output"):
            # By linearity, G needs to be applied only to the error of the images.
            unmodelled.sub_(self._recover_spectra(perturbations, solver.images - images))
            errors = self._compute_signal(unmodelled)
        if forward_model.calibration.has_aberration:
            # The samples assume an exact slowness map, but each cell is a fitted real unknown.
            _, measurement_count = fit.count_degrees_of_freedom(forward_model)
            errors *= (1 + self._count_slowness_cells() / 2 / measurement_count).sqrt()
        return errors

    def _count_slowness_cells(self) -> float:
        """Return the slowness map's cell count, limited to cells of half a wavelength."""
        calibration = self._forward_model.calibration
        wavelength_m = self._forward_model.encoding.acquisition.wavelength_m
        resolvable_count = calibration.slowness_size_m.prod() / (wavelength_m / 2) ** 2
        return min(calibration.slowness.size, float(resolvable_count))

    def _recover_spectra(self, frames: Tensor, images: Tensor) -> Tensor:
        """Return the multistatic spectra Gρ + e, with e decoded from the residuals of `images`."""
        scattered, residuals = self._scatter_images(frames, images)
        return self._add_unmodelled_echo(scattered, residuals.mul_(self._fit.weighting.weights))

    def _draw_unmodelled_spectra(self, sample_count: int, generator: torch.Generator) -> Tensor:
        cell_count, measurement_count = self._fit.count_degrees_of_freedom(self._forward_model)
        # The level of e was estimated after the image and the Toeplitz component had absorbed part
        # of the mismatch, so restore that part.
        layering = self._forward_model.calibration.layering
        unstructured_fraction = max(1 - layering, _MIN_UNSTRUCTURED_FRACTION)
        power_gain = (1 + cell_count / measurement_count) / unstructured_fraction
        return self._unmodelled_echo.draw_spectra(sample_count, power_gain, generator)

    def _scatter_images(self, frames: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the spectra Gρ, and the residuals `frames` − HGρ."""
        scattered = self._forward_model.operator.scatter(images * self._forward_model.image_gains)
        return scattered, frames - self._forward_model.encode_spectra(scattered)

    def _add_unmodelled_echo(self, scattered: Tensor, residuals: Tensor) -> Tensor:
        """Return Gρ + e at every bin, from Gρ within the band."""
        spectra = self._unmodelled_echo.decode_residuals(residuals)
        return spectra.index_add_(1, self._forward_model.band.bins, scattered)

    def _compute_signal(self, spectra: Tensor) -> Tensor:
        encoding = self._forward_model.encoding
        return encoding.fourier.compute_signal(spectra, encoding.multistatic.n_samples)
