"""Choosing the transmits that minimise the expected recovery error, from a previous frame's fit.

Pixels are treated as independent. The intensity of the chosen transmits at a pixel sets its SNR,
and its error falls as 1/√(1 + SNR): only as a root, since one transmit measures only part of its
spatial spectrum. Transmits are chosen greedily, and each is then replaced given the others.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition, check_transmits
from dbrefocus.engine.operators.interface import Illumination
from dbrefocus.engine.result import TransmitDesignStatistics
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.engine.tensors.smoothing import smooth_axis
from dbrefocus.engine.wave.forward.model import ForwardModel
from dbrefocus.engine.wave.solver.fit import FrameFit
from dbrefocus.errors import InputError

_SMOOTHING_ROWS = 5.0
_SWEEP_COUNT = 2
#: The fraction of a depth's echo power that acts as noise on each of its pixels. On the hearts used
#: for tuning, values from 0.1 to 10 gain equally, and 0 gains nothing.
_CLUTTER_FRACTION = 1.0


class HasDesignStatistics(Protocol):
    """A result, such as a `Recovery` or an `Output`."""

    @property
    def design_statistics(self) -> TransmitDesignStatistics | None: ...


def compute_design_statistics(
    forward_model: ForwardModel, fit: FrameFit
) -> TransmitDesignStatistics | None:
    """Return the input of a `TransmitChooser`, with no read on the host.

    None if the operator provides no `illumination`.
    """
    grid = forward_model.grid
    illumination = forward_model.operator.illumination
    if illumination is None:
        return None
    variance = smooth_axis(forward_model.encoding.kernels, fit.variance, _SMOOTHING_ROWS, dim=0)
    interference = fit.weighting.variance + _CLUTTER_FRACTION * fit.weighting.echo_power
    precision_per_intensity = (
        grid.receive_energy / grid.sample_at_echo_times(interference) * fit.pixels_per_cell
    )
    indices = illumination.pixel_indices
    maps = torch.stack([grid.echo_energy.take(indices), precision_per_intensity.take(indices)])
    return TransmitDesignStatistics(illumination, maps * variance.take(indices))


class TransmitChooser:
    """Chooses the next frame's transmits from `candidates`, which must use the results' probe."""

    def __init__(self, candidates: Acquisition) -> None:
        self.candidates = candidates
        self._cached_intensity: tuple[Illumination, Tensor] | None = None

    @use_default_torch_modes()
    def __call__(
        self, result: HasDesignStatistics, count: int, kept: Sequence[int] = ()
    ) -> list[int]:
        """Return the indices of the best `count` candidates, in ascending order.

        Args:
            result: A previous result of the `wave` or `joined` method.
            count: The number of transmits to choose.
            kept: Indices of candidates that are transmitted anyway. They are not returned.
        """
        statistics = result.design_statistics
        if statistics is None:
            raise InputError(
                "transmits are chosen from a result of the wave prior, but "
                "result.design_statistics is None"
            )
        if kept:
            check_transmits(kept, self.candidates.n_transmits)
        max_count = self.candidates.n_transmits - len(kept)
        if not 1 <= count <= max_count:
            raise InputError(f"1 to {max_count} transmits can be chosen, not count={count}")

        prior_errors, snr_per_intensity = statistics.pixel_statistics.flatten(1)
        snr = self._get_intensity(statistics.illumination) * snr_per_intensity
        chosen: list[int] = []
        for _ in range(_SWEEP_COUNT * count):
            if len(chosen) == count:
                del chosen[0]  # reconsider the oldest choice
            selected = [*kept, *chosen]
            expected_errors = (snr + (1 + snr[selected].sum(dim=0))).rsqrt_() @ prior_errors
            expected_errors[selected] = torch.inf
            chosen.append(int(expected_errors.argmin()))
        return sorted(chosen)

    def _get_intensity(self, illumination: Illumination) -> Tensor:
        """Return the intensity as (candidate, pixel), cached for the latest `illumination`."""
        if not self._cached_intensity or self._cached_intensity[0] is not illumination:
            self._cached_intensity = illumination, illumination.compute_intensity(self.candidates)
        return self._cached_intensity[1]
