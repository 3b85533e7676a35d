"""The samplers against a correlated Gaussian prior, whose posterior is known exactly."""

from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest
import torch

from dbrefocus.engine.flow import samplers
from dbrefocus.engine.flow.baseband import Baseband
from dbrefocus.engine.flow.covariance import (
    StructuredCovariance,
    WhiteCovariance,
    compute_conditional_variance,
)
from dbrefocus.engine.flow.domain import Normalisation, Probe
from dbrefocus.engine.flow.likelihood import CodedLikelihood, DelayedLikelihood
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.kernels import select_kernels
from tests.support import DEVICE, compute_error_db, make_gaussian_noise

ELEMENT_COUNT = 12
TRANSMIT_COUNT = 4
TIME_SAMPLE_COUNT = 16
POSTERIOR_SAMPLE_COUNT = 48

parametrize_families = pytest.mark.parametrize("family", ["random", "diverging"])


def make_white_noise(*shape, seed):
    """Return complex128 noise whose I and Q each have unit variance."""
    return make_gaussian_noise(*shape, seed=seed, dtype=torch.cdouble) * 2**0.5


def make_noise_source():
    """Return a function that draws new white noise, as (posterior sample, *shape), on each call."""
    seeds = count(10)

    def draw_noise(shape):
        noise = make_gaussian_noise(POSTERIOR_SAMPLE_COUNT, *shape, seed=next(seeds))
        return (noise * 2**0.5).to(DEVICE)

    return draw_noise


def build_dense_encoding_matrix(encoding, length):
    """Return H as (sample · transmit, time · element), for `length` baseband samples."""
    acquisition = encoding.acquisition
    frequencies_hz = torch.fft.fftfreq(length, 0.24e-6, dtype=torch.float64) + 4e6
    delay_phasors = torch.exp(
        -2j * np.pi * frequencies_hz[:, None, None] * torch.tensor(acquisition.delays_s)
    )
    transfer_function = delay_phasors * torch.tensor(acquisition.apodization)
    dft = torch.fft.fft(torch.eye(length, dtype=torch.cdouble), norm="ortho")
    windowed_inverse_dft = dft.mH.roll(encoding.support.start, dims=0)[:TIME_SAMPLE_COUNT]
    matrix = torch.einsum("nf,fke,fm->nkme", windowed_inverse_dft, transfer_function, dft)
    return matrix.flatten(2).flatten(0, 1)


class IdentityNormalisation(Normalisation):
    """Leaves the frame in its own units."""

    def compute_reference_amplitude(self, kernels, echo_power):
        return torch.ones_like(echo_power)


class GaussianProblem:
    """Elements are correlated over a 30 dB spectrum, and the noise rises by 20 dB with depth.

    Variances are those of I or Q. Matrices act on (time, element), identically for each receiver.
    `time_axis`, `to_coefficients` and `from_coefficients` make it a `StructuredCovariance` layout.
    """

    time_axis = 1

    def __init__(self, family):
        probe = phased_array(ELEMENT_COUNT, TIME_SAMPLE_COUNT)
        acquisition = with_sequence(probe, family, TRANSMIT_COUNT, seed=3)
        encoding = Encoding(acquisition, select_kernels(DEVICE))
        baseband = Baseband(encoding, Probe.from_acquisition(acquisition))
        self.shape = torch.Size([baseband.length, ELEMENT_COUNT, ELEMENT_COUNT])
        self.matrix = build_dense_encoding_matrix(encoding, baseband.length)

        eigenvalues = torch.logspace(0, -3, ELEMENT_COUNT, dtype=torch.float64)
        self.eigenvalues = eigenvalues / eigenvalues.mean()
        random_matrix = make_gaussian_noise(ELEMENT_COUNT, ELEMENT_COUNT, dtype=torch.cdouble)
        self.basis = torch.linalg.qr(random_matrix).Q
        prior_factor = self.expand_over_time(self.basis * self.eigenvalues.sqrt())

        noise_by_depth = ELEMENT_COUNT * torch.logspace(
            -2.3, -0.3, TIME_SAMPLE_COUNT, dtype=torch.float64
        )
        self.noise_variance = noise_by_depth.repeat_interleave(TRANSMIT_COUNT)
        latent = make_white_noise(len(prior_factor), ELEMENT_COUNT, seed=1)
        noise = make_white_noise(len(self.matrix), ELEMENT_COUNT, seed=2)
        self.data = self.matrix @ prior_factor @ latent
        self.data += noise * self.noise_variance.sqrt()[:, None]
        self.posterior_mean, self.posterior_variance = self._solve_posterior(
            prior_factor @ prior_factor.mH
        )

        frame = self.data.view(TIME_SAMPLE_COUNT, TRANSMIT_COUNT, ELEMENT_COUNT).transpose(0, 1)
        likelihood_type = CodedLikelihood if encoding.is_pure_code else DelayedLikelihood
        self.likelihood = likelihood_type(
            encoding,
            baseband,
            IdentityNormalisation(None, 7, 1),
            frame.to(DEVICE, torch.cfloat),
            2 * noise_by_depth.float().to(DEVICE),
        )

    def _solve_posterior(self, prior_covariance):
        matrix = self.matrix
        data_covariance = matrix @ prior_covariance @ matrix.mH + self.noise_variance.diag()
        gain = prior_covariance @ matrix.mH @ data_covariance.inverse()
        covariance = prior_covariance - gain @ matrix @ prior_covariance
        return (gain @ self.data).view(self.shape), covariance.diagonal().real.view(self.shape[:2])

    def expand_over_time(self, element_matrix):
        """Return the block-diagonal matrix that applies `element_matrix` at every time."""
        return torch.kron(torch.eye(self.shape[0]), element_matrix.contiguous())

    def build_denoising_matrix(self, t):
        shrinkage = (1 - t) * self.eigenvalues / ((1 - t) ** 2 * self.eigenvalues + t**2)
        return self.basis * shrinkage @ self.basis.mH

    def denoise(self, x, t):
        return self.build_denoising_matrix(float(t)).to(x) @ x

    def to_coefficients(self, data):
        return torch.view_as_real(self.basis.mH.to(data) @ data)

    def from_coefficients(self, volume):
        coefficients = torch.view_as_complex(volume)
        return self.basis.to(coefficients) @ coefficients

    def build_white_covariance(self, estimate, t):
        return WhiteCovariance(compute_conditional_variance(1.0, t))

    def build_structured_covariance(self, estimate, t):
        """The white term covers the weakest modes, as the network's variance floor does."""
        t = torch.as_tensor(t).cpu()
        floor = compute_conditional_variance(0.01, t)
        deviation = (compute_conditional_variance(self.eigenvalues, t) - floor).clamp(min=0).sqrt()
        return StructuredCovariance(
            WhiteCovariance(floor.to(DEVICE)), self, deviation[:, None, None].to(estimate.real)
        )

    def score_samples(self, samples):
        """Return the squared bias and the variance of `samples`, over the posterior variance."""
        samples = samples.cpu()
        sample_variance = samples.var(dim=0).mean() / 2
        squared_error = (samples.mean(dim=0) - self.posterior_mean).abs().square().mean() / 2
        squared_bias = squared_error - sample_variance / len(samples)
        posterior_variance = self.posterior_variance.mean()
        return float(squared_bias / posterior_variance), float(sample_variance / posterior_variance)


get_problem = cache(GaussianProblem)


@parametrize_families
def test_guidance_is_adjoint_of_residual(family):
    problem = get_problem(family)
    x = make_white_noise(3, *problem.shape, seed=5)
    direction, norm = problem.likelihood.compute_guidance(x.to(DEVICE, torch.cfloat))
    residual = problem.data - problem.matrix @ x.flatten(1, 2)
    assert compute_error_db(direction.flatten(1, 2), problem.matrix.mH @ residual) < -100
    assert compute_error_db(norm, torch.linalg.vector_norm(residual, dim=(1, 2))) < -100


@pytest.mark.parametrize(("family", "max_error_db"), [("random", -100), ("diverging", -16)])
@pytest.mark.parametrize("variance", [0.02, 1.0])
def test_correction_is_posterior_mean_under_white_prior(family, max_error_db, variance):
    problem = get_problem(family)
    matrix = problem.matrix
    x = make_white_noise(2, *problem.shape, seed=6)
    gram = matrix @ matrix.mH + (problem.noise_variance / variance).diag()
    expected = matrix.mH @ torch.linalg.solve(gram, problem.data - matrix @ x.flatten(1, 2))
    actual = problem.likelihood.compute_correction(x.to(DEVICE, torch.cfloat), variance, None)
    assert compute_error_db(actual.flatten(1, 2), expected) < max_error_db


def test_structured_covariance_converges_to_posterior_mean():
    problem = get_problem("random")
    matrix = problem.matrix
    x = make_white_noise(2, *problem.shape, seed=8)
    estimate = x.to(DEVICE, torch.cfloat)
    covariance = replace(problem.build_structured_covariance(estimate, 0.6), iteration_count=60)
    actual = covariance.compute_posterior_mean(estimate, problem.likelihood, None)

    variances = covariance.deviation.flatten().cpu().double() ** 2 + covariance.white.variance.cpu()
    prior_covariance = problem.expand_over_time(problem.basis * variances @ problem.basis.mH)
    gram = matrix @ prior_covariance @ matrix.mH + problem.noise_variance.diag()
    prior_mean = x.flatten(1, 2)
    residual = problem.data - matrix @ prior_mean
    expected = prior_mean + prior_covariance @ matrix.mH @ torch.linalg.solve(gram, residual)
    assert compute_error_db(actual.flatten(1, 2), expected) < -80


@parametrize_families
@pytest.mark.parametrize("covariance_kind", ["white", "structured"])
@pytest.mark.parametrize(
    ("steps", "max_bias", "variance_tolerance"), [(4, 0.55, 0.35), (16, 0.17, 0.2), (64, 0.04, 0.1)]
)
def test_flower_converges_to_posterior(
    family, covariance_kind, steps, max_bias, variance_tolerance
):
    problem = get_problem(family)
    build_covariance = getattr(problem, f"build_{covariance_kind}_covariance")
    draw_noise = make_noise_source()
    schedule = samplers.build_flower_schedule(steps)
    initial_state = samplers.draw_posterior_state(
        problem.likelihood,
        torch.zeros(1, *problem.shape, dtype=torch.cfloat, device=DEVICE),
        WhiteCovariance(torch.ones((), device=DEVICE)),
        schedule[0].to(DEVICE),
        draw_noise,
    )
    samples = samplers.flower(
        problem.denoise, build_covariance, problem.likelihood, schedule, initial_state, draw_noise
    )
    bias, variance = problem.score_samples(samples)
    assert bias < max_bias
    assert variance == pytest.approx(1, abs=variance_tolerance)


@parametrize_families
@pytest.mark.parametrize(("steps", "zeta"), [(30, 1), (100, 0.35), (300, 0.1)])
def test_dps_approximates_posterior(family, steps, zeta):
    """The total guidance is `zeta` times `steps`. DPS underestimates the variance at any count."""
    problem = get_problem(family)
    initial_state = make_noise_source()(problem.shape)
    schedule = samplers.build_dps_schedule(steps)
    samples = samplers.dps(problem.denoise, problem.likelihood, schedule, initial_state, zeta)
    bias, variance = problem.score_samples(samples)
    assert bias < 0.18
    assert 0.7 < variance < 1


def test_unguided_dps_samples_prior():
    problem = get_problem("random")
    initial_state = make_noise_source()(problem.shape)
    schedule = samplers.build_dps_schedule(300)
    samples = samplers.dps(problem.denoise, problem.likelihood, schedule, initial_state, 0)
    coefficients = problem.basis.mH @ samples.cpu().cdouble()
    mode_variances = coefficients.abs().square().mean(dim=(0, 1, 3)) / 2
    assert mode_variances.tolist() == pytest.approx(problem.eigenvalues.tolist(), rel=0.1)


@parametrize_families
def test_dps_matches_algorithm_1_of_paper(family):
    problem = get_problem(family)
    steps = 7
    scales = torch.tensor([1, 3, 0.2])[:, None, None, None]
    initial_state = make_white_noise(3, *problem.shape, seed=7) * scales

    expected = initial_state.flatten(1, 2)
    for t in np.arange(steps, 0, -1) / steps:
        jacobian = problem.expand_over_time(problem.build_denoising_matrix(t))
        velocity = (expected - jacobian @ expected) / t
        residual = problem.data - problem.matrix @ (expected - t * velocity)
        norm = torch.linalg.vector_norm(residual, dim=(1, 2), keepdim=True)
        guidance = 0.35 * jacobian.mH @ problem.matrix.mH @ residual / norm
        expected = expected + guidance - velocity / steps

    schedule = samplers.build_dps_schedule(steps)
    initial_state = initial_state.to(DEVICE, torch.cfloat)
    actual = samplers.dps(problem.denoise, problem.likelihood, schedule, initial_state)
    assert compute_error_db(actual.flatten(1, 2), expected) < -100
