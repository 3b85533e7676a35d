"""Fitting a frame's reflectivity ρ, while estimating the variance map Σ and the weighting W."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from dbrefocus.engine.operators.motion import MovingFrameOperator
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.forward.weighting import Weighting
from dbrefocus.engine.wave.solver import motion, variance_map
from dbrefocus.engine.wave.solver.iteration import DirectionTransform, Solver
from dbrefocus.engine.wave.solver.variance_map import VarianceHook, VarianceState
from dbrefocus.engine.wave.solver.warm_start import WarmStart

#: The iterations that suffice to evaluate a model.
MIN_ITERATIONS = 9
#: The limit when the solver stops by its convergence test.
MAX_ITERATIONS = 32
#: The further iterations that run with a variance hook. A fixed iteration count includes them.
HOOK_ITERATION_COUNT = 6
#: The limit on the predicted remaining change, per degree of freedom. Hearts from 4 transmits are
#: then within 0.004 of their result after 25 iterations.
_CONVERGENCE_TOLERANCE = 3.1
#: At 9, speckle on 128 elements passes the convergence test too early, and loses 0.35 dB.
_MIN_CONVERGED_ITERATIONS = 11


@dataclass(frozen=True)
class FrameFit:
    """The solver's state for one frame, after `iteration_count` iterations."""

    iteration_count: int
    image: Tensor  # ρ, (row, column)
    residual: Tensor  # the frame minus HGρ
    variance: Tensor  # Σ, (row, column)
    pixels_per_cell: Tensor  # a scalar: the pixels in one resolution cell
    weighting: Weighting
    warm_start: WarmStart  # for the next frame
    normalised_velocity: Tensor | None  # (row, column), as `VelocityBasis` defines it
    is_converged: Tensor | bool = True  # a boolean scalar, if `fit_frame` checked it

    def compute_motion_compensated_frame(
        self, forward_model: ForwardModel, measurement: Measurement
    ) -> Tensor:
        """Return the frame that a static scene would have produced."""
        if self.normalised_velocity is None:
            return measurement.frame
        return self.residual + forward_model.operator.forward(self.image[None])[0]

    def count_degrees_of_freedom(self, forward_model: ForwardModel) -> tuple[Tensor, Tensor]:
        """Return the effective numbers of resolved cells and of independent measurements.

        Each resolution cell is counted as if it were the only unknown.
        """
        precision = forward_model.compute_normal_diagonal(self.weighting)
        resolved_fraction = variance_map.compute_resolved_fraction(
            self.variance, precision, self.pixels_per_cell
        )
        bins_per_frequency = forward_model.encoding.fourier.bins_per_frequency
        independent_fraction = forward_model.whitener.echo_fraction / bins_per_frequency
        valid_count = self.weighting.weights.square().sum()
        measurement_count = independent_fraction * valid_count + DIVISION_EPSILON
        return resolved_fraction.sum() / self.pixels_per_cell, measurement_count


def fit_frame(
    forward_model: ForwardModel,
    measurement: Measurement,
    iteration_count: int | None,
    progress: ProgressCallback = ignore_progress,
    hook: VarianceHook | None = None,
    warm_start: WarmStart | None = None,
    min_iteration_count: int = 0,
    checks_convergence: bool = False,
) -> FrameFit:
    """Return the fit of one frame.

    Args:
        iteration_count: None iterates until convergence. With a count, nothing is read on the host.
        hook: Corrects Σ during the last `HOOK_ITERATION_COUNT` iterations.
        warm_start: That of the previous frame's fit.
        min_iteration_count: The first iteration at which the convergence test applies.
        checks_convergence: Set the fit's `is_converged` to the result of that test.
    """
    fitter = FrameFitter(forward_model, measurement, warm_start)
    hook_count = HOOK_ITERATION_COUNT if hook else 0

    def report_progress(completed_count: float) -> None:
        progress(estimate_progress_fraction(completed_count, iteration_count))

    count_before_hook = iteration_count - hook_count if iteration_count else iteration_count
    deque(fitter.run_iterations(count_before_hook, report_progress, min_iteration_count), maxlen=0)
    is_converged = fitter.check_convergence(min_iteration_count) if checks_convergence else True
    if count_before_hook is None or not iteration_count:
        count_before_hook = fitter.completed_iteration_count
    while fitter.completed_iteration_count < count_before_hook + hook_count:
        fitter.step(hook if fitter.completed_iteration_count > count_before_hook else None)
        report_progress(fitter.completed_iteration_count)
    return replace(fitter.current_fit, is_converged=is_converged)


def predict_iteration_count(min_iteration_count: int) -> int:
    """Return the first iteration, from `min_iteration_count` on, at which the solver may stop."""
    first_odd_count = max(min_iteration_count, _MIN_CONVERGED_ITERATIONS) | 1
    return min(first_odd_count, MAX_ITERATIONS)


def estimate_progress_fraction(completed_count: float, iteration_count: int | None) -> float:
    """Return the completed fraction of a fit.

    Without an `iteration_count` it is an estimate: most fits converge soon after `MIN_ITERATIONS`.
    """
    return completed_count / (iteration_count or max(completed_count + 2, MIN_ITERATIONS + 4))


def fit_frame_batch(
    forward_model: ForwardModel,
    measurements: Sequence[Measurement],
    iteration_count: int | None,
    min_iteration_count: int,
) -> list[FrameFit]:
    """Return `fit_frame` of each measurement, applying the operator to all of them in one batch.

    `forward_model` must not include motion, which gives each frame a different operator.
    """
    fitters = [FrameFitter(forward_model, measurement) for measurement in measurements]
    while True:
        active_fitters = [
            fitter
            for fitter in fitters
            if not fitter.is_finished(iteration_count, min_iteration_count)
        ]
        if not active_fitters:
            return [fitter.current_fit for fitter in fitters]
        FrameFitter.step_batch(active_fitters)


class FrameFitter:
    """One frame's fit in progress. Σ, W and any motion are re-estimated every second iteration."""

    def __init__(
        self,
        forward_model: ForwardModel,
        measurement: Measurement,
        warm_start: WarmStart | None = None,
        ensemble: Tensor | None = None,
    ) -> None:
        """Estimate the initial W, motion and Σ.

        `ensemble` (frame, transmit, sample, receiver) holds frames that are fitted with common
        estimates and step lengths. Its first frame must be that of `measurement`.
        """
        self._forward_model = forward_model
        self._measurement = measurement
        self._warm_start = warm_start
        self.completed_iteration_count = 0

        weights = forward_model.compute_data_weights(measurement, measurement.frame)
        weighting = Weighting.from_frame(
            forward_model.whitener, measurement.frame, measurement.noise_variance, weights
        )
        frames = measurement.frame[None] if ensemble is None else ensemble
        solver = Solver(forward_model, frames, weighting, has_shared_coefficients=len(frames) > 1)
        self._solver = solver

        self._moving_operator: MovingFrameOperator | None = None
        if velocity_basis := forward_model.velocity_basis:
            velocity = motion.estimate_initial_velocity(forward_model, velocity_basis, solver)
            self._moving_operator = MovingFrameOperator(
                forward_model.operator, velocity_basis, velocity
            )
            solver.frame_operator = self._moving_operator

        self._backprojections = solver.compute_data_gradient()
        valid_count_by_depth = weights.square().sum(dim=(0, 2))
        echo_energy = (weighting.echo_power / weighting.variance * valid_count_by_depth).sum()
        echo_energy /= forward_model.encoding.fourier.bins_per_frequency
        solver.variance = variance_map.estimate_initial_variance(
            forward_model.encoding.kernels,
            image_power=compute_power(self._backprojections).mean(dim=0),
            precision=solver.precision,
            obliquity_cosine=forward_model.grid.obliquity_cosine,
            echo_energy=echo_energy,
        )

    @property
    def images(self) -> Tensor:
        """The reflectivity of every frame, as (batch, row, column)."""
        return self._solver.images

    @property
    def current_fit(self) -> FrameFit:
        """The first frame's fit. Its tensors are views, which the next iteration overwrites."""
        solver = self._solver
        image = solver.images[0]
        velocity = self._moving_operator.normalised_velocity if self._moving_operator else None
        return FrameFit(
            iteration_count=self.completed_iteration_count,
            image=image,
            residual=solver.residuals[0],
            variance=solver.variance,
            pixels_per_cell=solver.pixels_per_cell,
            weighting=solver.weighting,
            warm_start=WarmStart(self._backprojections[0], image),
            normalised_velocity=velocity,
        )

    def run_iterations(
        self,
        iteration_count: int | None,
        on_step: ProgressCallback = ignore_progress,
        min_iteration_count: int = 0,
    ) -> Iterator[FrameFit]:
        """Yield the fit after each iteration, until `is_finished`.

        `on_step` receives the number of completed iterations.
        """
        while not self.is_finished(iteration_count, min_iteration_count):
            self.step()
            on_step(self.completed_iteration_count)
            yield self.current_fit

    def is_finished(self, iteration_count: int | None, min_iteration_count: int) -> bool:
        """Return whether `iteration_count` is reached or, if it is None, the fit has converged."""
        if iteration_count is not None:
            return self.completed_iteration_count >= iteration_count
        return bool(self.check_convergence(min_iteration_count))

    def check_convergence(self, min_iteration_count: int) -> Tensor | bool:
        """Return whether the solver may stop now, with no read on the host.

        Similar frames should take equal iteration counts, or their difference would appear as flow.
        So the solver runs at least `min_iteration_count`, and doubles its tolerance at that count.
        """
        completed_count = self.completed_iteration_count
        if completed_count >= MAX_ITERATIONS:
            return True
        if completed_count < min_iteration_count:
            return False
        tolerance_factor = 2 if completed_count == min_iteration_count else 1
        return self._is_converged(tolerance_factor)

    def step(self, hook: VarianceHook | None = None) -> None:
        """Run one iteration. `hook` corrects Σ if this iteration re-estimates it."""
        self.step_batch([self], hook)

    @staticmethod
    def step_batch(fitters: Sequence["FrameFitter"], hook: VarianceHook | None = None) -> None:
        """Run one iteration of `fitters`, which must have one operator and one iteration count."""
        solvers = [fitter._solver for fitter in fitters]
        completed_count = fitters[0].completed_iteration_count
        if completed_count == 0:
            gradients = [fitter._backprojections for fitter in fitters]
            Solver.step_batch(solvers, gradients, fitters[0]._make_warm_start_transform())
        else:
            if completed_count % 2 == 0:
                for fitter in fitters:
                    fitter._update_estimates(hook)
            Solver.step_batch(solvers)
        for fitter in fitters:
            fitter.completed_iteration_count += 1

    def _make_warm_start_transform(self) -> DirectionTransform | None:
        if not self._warm_start:
            return None
        kernels = self._forward_model.encoding.kernels
        return partial(
            self._warm_start.compute_initial_direction, kernels, self._backprojections[0]
        )

    def _update_estimates(self, hook: VarianceHook | None) -> None:
        """Re-estimate the motion, W and Σ from the current image."""
        solver = self._solver
        forward_model = self._forward_model
        velocity_basis = forward_model.velocity_basis
        if self._moving_operator and velocity_basis and self.completed_iteration_count > 2:
            velocity = motion.refine_velocity(
                forward_model, velocity_basis, solver, self._moving_operator
            )
            self._moving_operator = MovingFrameOperator(
                forward_model.operator, velocity_basis, velocity
            )
            solver.restart_from_image(solver.images[0], self._moving_operator, keep_momentum=True)
        weights = forward_model.compute_data_weights(self._measurement, solver.residuals[0])
        solver.update_weighting(weights, self.completed_iteration_count)
        solver.refine_variance()
        if hook:
            state = VarianceState(
                variance=solver.variance,
                image=solver.images[0].clone(),
                precision=solver.precision,
                pixels_per_cell=solver.pixels_per_cell,
                energy=forward_model.grid.echo_energy,
                facing=forward_model.grid.obliquity_cosine,
                positions_m=forward_model.grid.positions_m,
            )
            solver.variance = variance_map.apply_hook(hook, state)

    def _is_converged(self, tolerance_factor: float) -> Tensor | bool:
        """Return whether further iterations would change HGρ by about its uncertainty or less.

        Under W that uncertainty is one unit for each degree of freedom, so weak depths count like
        strong ones. Steps decay as a power of the iteration count, so the remaining ones sum to
        about that count times the last. Pixels between narrow beams change HGρ little and converge
        late, so uneven insonification tightens the test. Only odd iterations are tested: they
        follow a new estimate of Σ, and so show whether that has converged too.
        """
        completed_count = self.completed_iteration_count
        if completed_count < _MIN_CONVERGED_ITERATIONS or completed_count % 2 == 0:
            return False
        cell_count, value_count = self.current_fit.count_degrees_of_freedom(self._forward_model)
        uniformity = self._forward_model.grid.transmit_uniformity
        remaining_energy = completed_count * self._solver.compute_last_step_energy() / uniformity
        tolerance = tolerance_factor * _CONVERGENCE_TOLERANCE
        return remaining_energy <= tolerance * cell_count * value_count / (cell_count + value_count)
