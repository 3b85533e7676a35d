"""The beamformer's fast-time filter, which rejects noise outside the pulse's band."""

import torch
from torch import Tensor

from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power

#: The pulse's −6 dB width over its centre frequency: that of a common probe.
_FRACTIONAL_BANDWIDTH = 0.6
#: Candidate centre frequencies, in octaves from the carrier. The first one wins a tie.
_CENTRE_OCTAVES = 0.0, -0.5, 0.5, -1.0, 1.0
#: A candidate's penalty per squared octave. A nominal harmonic may be 20 dB below its fundamental.
_OCTAVE_PENALTY_DB = 25
#: The noise floor over the weakest candidate's power. Under 1, so white noise selects the carrier.
_NOISE_FLOOR_FRACTION = 0.9
_MAX_PAIR_COUNT = 256  # in the estimate of the power spectrum


class MatchedFilter:
    """The spectrum of a zero-phase Gaussian pulse at the carrier, with unit peak gain.

    It is one fixed filter, so images are linear in the data, unless the echoes are clearly half an
    octave or more from the nominal carrier. Then the filter centred there replaces it.
    """

    def __init__(self, frequencies_hz: Tensor, carrier_hz: float, device: torch.device) -> None:
        octaves = torch.tensor(_CENTRE_OCTAVES, dtype=torch.float64)[:, None]
        centres_hz = carrier_hz * 2**octaves
        frequencies_hz = frequencies_hz.abs()
        is_sampled = (centres_hz > frequencies_hz.min()) & (centres_hz < frequencies_hz.max())
        gains = 0.5 ** ((frequencies_hz / centres_hz - 1) / (_FRACTIONAL_BANDWIDTH / 2)) ** 2
        prior = is_sampled * 10 ** (-_OCTAVE_PENALTY_DB / 10 * octaves**2)
        weights = gains**2 / (gains**2).sum(dim=1, keepdim=True)
        self._gains = gains.to(device, torch.float32)  # (candidate, bin)
        self._weights = weights.to(device, torch.float32)
        self._prior = prior[:, 0].to(device, torch.float32)

    def filter_spectra_(self, spectra: Tensor) -> Tensor:
        """Filter (batch, pair, bin) in place. The first frame selects the filter for all."""
        pair_stride = -(-spectra.shape[1] // _MAX_PAIR_COUNT)
        subset = spectra[0, ::pair_stride]
        # Normalise by the peak, whose square could overflow.
        scale = (torch.view_as_real(subset).abs().amax() + DIVISION_EPSILON).reciprocal()
        band_power = (self._weights * compute_power(subset * scale).sum(dim=0)).sum(dim=1)
        scores = (band_power - _NOISE_FLOOR_FRACTION * band_power.amin()) * self._prior
        gain = self._gains.index_select(0, scores.argmax(dim=0, keepdim=True))
        return spectra.mul_(gain.to(spectra.dtype))
