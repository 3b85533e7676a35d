"""Training examples for flow matching: noisy crops of frames, and their regression targets."""

import math

import numpy as np
import psutil
import torch
from torch import Tensor

from dbrefocus.engine.acquisition.geometry import is_mirror_symmetric
from dbrefocus.engine.flow.baseband import Baseband
from dbrefocus.engine.flow.domain import Domain
from dbrefocus.engine.flow.layouts import build_layout
from dbrefocus.engine.flow.prior import NetworkScales
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.tensors.smoothing import compute_power
from dbrefocus.kernels import select_kernels
from dbrefocus.training.corpus import Corpus, FrameReference
from dbrefocus.training.trainer import TrainingExample

_MAX_GAIN_DB = 4  # a random gain, because recovery only estimates the level
_CACHE_MEMORY_FRACTION = 0.15  # of the machine's memory
_DIVISION_EPSILON = 1e-38


class FlowExamples:
    """An `ExampleSampler` of crops `crop_samples` deep, or of whole frames if that is None.

    Each crop gets a random complex gain and, if the probe is symmetric, a random mirroring.
    """

    def __init__(self, corpus: Corpus, domain: Domain, crop_samples: int | None) -> None:
        self.corpus = corpus
        self.domain = domain
        self.crop_samples = crop_samples
        self._can_mirror = is_mirror_symmetric(corpus.acquisition, 1e-5)
        budget_bytes = _CACHE_MEMORY_FRACTION * psutil.virtual_memory().total
        frame_bytes = 8 * math.prod(corpus.acquisition.frame_shape)
        self._max_cached_frames = int(budget_bytes / frame_bytes)
        # A plain dict, so that this object can be pickled for a worker process.
        self._cache: dict[FrameReference, tuple[Tensor, Tensor]] = {}

    def __call__(self, rng: np.random.Generator, held_out: bool) -> TrainingExample:
        """Draw one example, from the validation frames if `held_out`."""
        frames = self.corpus.validation_frames if held_out else self.corpus.training_frames
        data, range_wavelengths = self._get_frame(frames[rng.integers(len(frames))])
        crop = self._draw_crop(rng, len(data))
        clean = data[crop].flip(1, 2) if rng.random() < 0.5 and self._can_mirror else data[crop]
        magnitude = 10 ** (rng.uniform(-_MAX_GAIN_DB, _MAX_GAIN_DB) / 20)
        gain = magnitude * np.exp(2j * np.pi * rng.random())
        layout = build_layout(self.domain, range_wavelengths[crop], clean.device)
        clean = layout.to_coefficients(clean[None] * complex(gain))

        t = 1 / (1 + math.exp(-rng.standard_normal()))  # logit-normal
        noise = torch.from_numpy(rng.standard_normal(clean.shape, dtype=np.float32))
        x = (1 - t) * clean + t * noise
        scales = NetworkScales.from_time(t, self.domain)
        target = (scales.skip * x - (noise - clean)) / scales.output
        return TrainingExample(
            volume=layout.append_position_channels(x * scales.input)[0],
            condition=t,
            target=target[0],
            weight=scales.output**2,  # makes the loss the squared error of the velocity
        )

    def _draw_crop(self, rng: np.random.Generator, time_count: int) -> slice:
        length = min(self.crop_samples or time_count, time_count)
        # Drawing beyond the ends and clamping keeps the ends from being under-represented.
        start = int(rng.integers(-length // 4, time_count - 3 * length // 4 + 1))
        start = min(max(start, 0), time_count - length)
        return slice(start, start + length)

    def _get_frame(self, frame: FrameReference) -> tuple[Tensor, Tensor]:
        entry = self._cache.get(frame) or self._load_normalised_frame(frame)
        if len(self._cache) < self._max_cached_frames:
            self._cache[frame] = entry
        return entry

    def _load_normalised_frame(self, frame: FrameReference) -> tuple[Tensor, Tensor]:
        """Return (time, element, receiver) in the network's units, and the range of each time."""
        acquisition, samples = frame.read_frame()
        kernels = select_kernels("cpu")
        baseband = Baseband(Encoding(acquisition, kernels), self.domain.probe)
        recorded = baseband.recorded_slice
        normalisation = self.domain.normalisation
        data = baseband.to_network(samples / (samples.abs().mean() + _DIVISION_EPSILON))[recorded]
        echo_power = compute_power(data).mean(dim=(1, 2))
        data /= normalisation.compute_reference_amplitude(kernels, echo_power)[:, None, None]
        torch.view_as_real(data).clamp_(-normalisation.clip, normalisation.clip)
        return data, baseband.range_wavelengths[recorded]
