"""Training examples for the joined prior: the error of the wave method's variance map."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.registry import get_operator_type
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.preprocessing.pulse import PulseEstimator, compute_margin_samples
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver import learned_variance, variance_map
from dbrefocus.engine.wave.solver.descent import SubspaceDescent
from dbrefocus.engine.wave.solver.fit import fit_frame
from dbrefocus.kernels import select_kernels
from dbrefocus.simulation.noise import add_noise
from dbrefocus.training.corpus import Corpus, FrameReference
from dbrefocus.training.trainer import TrainingExample

#: Cases cycle through these sequence families and transmit counts.
_FAMILIES = "random", "focused", "diverging", "random", "wide", "focused", "plane"
_TRANSMIT_COUNTS = 1, 2, 4, 2, 1, 4, 8, 2, 1
#: Each case costs a full wave solve, so cases are few and cached.
_CASES_PER_FRAME = 2
_MAX_CASE_COUNT = 256
_CROP_COLUMNS = 64
_TRUE_IMAGE_ITERATION_COUNT = 7


def compute_itakura_saito_divergence(log_factor: Tensor, power_ratio: Tensor) -> Tensor:
    """Return the excess negative log-likelihood of each Gaussian pixel.

    Its expectation is minimal where exp(`log_factor`) is the mean of `power_ratio`.
    """
    log_error = power_ratio.log() - log_factor
    return log_error.exp() - log_error - 1


class JoinedExamples:
    """An `ExampleSampler` of feature maps, cropped to `crop_rows` and randomly mirrored."""

    def __init__(self, corpus: Corpus, crop_rows: int) -> None:
        self.corpus = corpus
        self.crop_rows = crop_rows
        self._cache: dict[tuple[int, bool], Tensor] = {}

    def __call__(self, rng: np.random.Generator, held_out: bool) -> TrainingExample:
        """Draw one example, from the validation frames if `held_out`."""
        frames = self.corpus.validation_frames if held_out else self.corpus.training_frames
        case_index = int(rng.integers(min(_CASES_PER_FRAME * len(frames), _MAX_CASE_COUNT)))
        key = case_index, held_out
        if key not in self._cache:
            self._cache[key] = self._compute_maps(frames[case_index % len(frames)], case_index)
        maps = self._cache[key]
        for dim, size in ((2, self.crop_rows), (3, _CROP_COLUMNS)):
            maps = maps.narrow(dim, int(rng.integers(maps.shape[dim] - size + 1)), size)
        if rng.random() < 0.5:
            maps = maps.flip(3)
        return TrainingExample(
            volume=maps[:-2], condition=0.0, target=maps[-2:-1].exp(), weight=maps[-1:]
        )

    def _compute_maps(self, frame: FrameReference, case_index: int) -> Tensor:
        """Return (channel, 1, row, column): the features, log(true power / Σ) and pixel weights."""
        multistatic, truth = frame.read_frame()
        model, measurement = _simulate_case(multistatic, truth, case_index)
        fit = fit_frame(model, measurement, None)
        grid = model.grid
        image = fit.image
        precision = model.compute_normal_diagonal(fit.weighting)
        variance = variance_map.refine_variance(
            model.encoding.kernels,
            fit.variance,
            compute_power(image),
            precision,
            fit.pixels_per_cell,
        )
        state = variance_map.VarianceState(
            variance,
            image,
            precision,
            fit.pixels_per_cell,
            grid.echo_energy,
            grid.obliquity_cosine,
            grid.positions_m,
        )

        true_image = _fit_true_image(model, image, truth / measurement.noise_estimate.scale)
        true_power = learned_variance.NOMINAL_PIXELS_PER_CELL * compute_power(true_image)
        power_floor = 1e-3 * learned_variance.compute_weighted_mean_variance(state)
        log_ratio = ((true_power + power_floor) / (variance + power_floor)).log()
        weights = grid.echo_energy / grid.echo_energy.mean()
        features = learned_variance.compute_features(state)
        maps = torch.cat([features, torch.stack([log_ratio, weights])[:, None]])
        row_count, column_count = image.shape
        column_padding = max(_CROP_COLUMNS - column_count, 0)
        row_padding = max(self.crop_rows - row_count, 0)
        return pad(maps, (0, column_padding, 0, row_padding))


def _simulate_case(
    multistatic: Acquisition, truth: Tensor, case_index: int
) -> tuple[ForwardModel, Measurement]:
    """Return the model and the noisy measurement of `truth` under the sequence of `case_index`."""
    family = _FAMILIES[case_index % len(_FAMILIES)]
    transmit_count = min(
        _TRANSMIT_COUNTS[case_index % len(_TRANSMIT_COUNTS)], multistatic.n_elements
    )
    acquisition = with_sequence(multistatic, family, transmit_count, case_index)
    encoding = Encoding(acquisition, select_kernels("cpu"), compute_margin_samples(acquisition))
    fourier = encoding.fourier
    clean = fourier.compute_signal(
        encoding.matrix @ fourier.compute_spectrum(truth), acquisition.n_samples
    )
    measurement = Measurement.from_frame(encoding, add_noise(clean, seed=case_index))
    estimator = PulseEstimator(fourier, encoding.kernels)
    band = estimator.build_band(estimator(measurement.frame, measurement.noise_variance))
    nominal = Calibration.from_acquisition(acquisition)
    return ForwardModel(get_operator_type()(encoding, band, nominal)), measurement


def _fit_true_image(model: ForwardModel, initial_image: Tensor, truth: Tensor) -> Tensor:
    """Return the reflectivity that predicts the multistatic `truth`, by a few descent steps."""
    fourier = model.encoding.fourier
    bins = model.band.bins
    energy = model.grid.echo_energy

    def predict_data(images: Tensor) -> Tensor:
        return fourier.compute_signal(model.operator.scatter(images), truth.shape[1], bins)

    # Scenes end at 45°. Pixels beyond can mimic the echoes of others, and would fill with aliases.
    sector_taper = (model.grid.obliquity_cosine / 0.68).clamp(max=1) ** 40
    image = initial_image * sector_taper
    descent = SubspaceDescent(
        model.encoding.kernels, truth - predict_data(image[None]), image.shape, 1, lambda x: x
    )
    for _ in range(_TRUE_IMAGE_ITERATION_COUNT):
        direction = model.operator.scatter_adjoint(
            fourier.compute_spectrum(descent.residuals, bins)
        )
        direction *= sector_taper / (energy + 0.02 * energy.max())
        descent.step(direction, predict_data(direction), torch.full_like(energy, torch.inf))
    return image + descent.images[0]
