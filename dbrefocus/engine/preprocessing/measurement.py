"""A frame prepared for the priors: normalised, without interference, and with a noise estimate."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from torch import Tensor

from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.preprocessing import artefacts
from dbrefocus.engine.preprocessing.noise import NoiseEstimate, divide_by_scale, estimate_noise
from dbrefocus.engine.tensors.arrays import as_real

#: The values sampled for `missing_fraction`, which decides whether a linear inverse is usable.
_MISSING_FRACTION_VALUE_COUNT = 2**17


@dataclass(frozen=True)
class Measurement:
    """A preprocessed frame and its validity masks. Nothing here reads a value on the host."""

    frame: Tensor  # (transmit, sample, receiver), in units of `noise_estimate.scale`
    noise_estimate: NoiseEstimate
    raw_frame: Tensor  # unscaled and with its interference, but zero for inactive receivers
    encoding: Encoding
    holdout_mask: Tensor | None = None  # true for values that are excluded from the fit

    @classmethod
    def from_frame(cls, encoding: Encoding, frame: Tensor) -> Self:
        """Mask `frame`, remove its interference, estimate its noise, and normalise it."""
        raw_frame = encoding.apply_receive_mask(frame)
        filtered = artefacts.remove_narrowband_interference(raw_frame)
        noise_estimate = estimate_noise(encoding, filtered)
        normalised = divide_by_scale(filtered, noise_estimate.scale)
        return cls(normalised, noise_estimate, raw_frame, encoding)

    @property
    def noise_variance(self) -> Tensor:
        """(sample,): the noise variance of `frame`."""
        return self.noise_estimate.noise_variance

    @cached_property
    def clipping_sign(self) -> Tensor:
        """The result of `artefacts.detect_clipping`, with zeros for held-out values."""
        sign = artefacts.detect_clipping(self.raw_frame)
        return sign if self.holdout_mask is None else sign * ~self.holdout_mask[..., None]

    @cached_property
    def valid_mask(self) -> Tensor:
        """Shaped like `frame`: 0 if clipped, held out or in a zero trace, and otherwise 1."""
        is_missing = (self._clipped_mask > 0) | artefacts.detect_zero_traces(self.raw_frame)
        if self.holdout_mask is not None:
            is_missing = is_missing | self.holdout_mask
        return self.encoding.apply_receive_mask((~is_missing).float())

    @cached_property
    def _clipped_mask(self) -> Tensor:
        """Shaped like `frame`: 1 where any component is clipped, and otherwise 0."""
        return self.clipping_sign.abs().amax(dim=3)

    @property
    def missing_fraction(self) -> Tensor:
        """The approximate fraction of values that are clipped or in a zero trace.

        Receivers that are zero in every transmit do not count as missing.
        """
        is_zero = artefacts.detect_zero_traces(self.raw_frame)
        zero_fraction = (is_zero & ~is_zero.all(dim=0)).float().mean()
        sample_stride = max(self.raw_frame.numel() // _MISSING_FRACTION_VALUE_COUNT, 1)
        clipped_fraction = (
            artefacts.detect_clipping(self.raw_frame[:, ::sample_stride]).abs().mean()
        )
        return zero_fraction + clipped_fraction

    def with_holdout(self, holdout_mask: Tensor) -> Self:
        """Return a copy in which the values under `holdout_mask` are not valid."""
        return replace(self, holdout_mask=holdout_mask)

    def compute_active_set(self, residual: Tensor) -> Tensor:
        """Return `valid_mask`, plus the clipped values that the fit does not exceed.

        `residual` is `frame` minus the fit. A clipped value is only a lower bound on the echo's
        magnitude. If all were excluded, only small values would remain, and the fit would shrink.
        """
        overshoot = (self.clipping_sign * as_real(residual)).clamp_(max=0).unbind(dim=3)
        return self.valid_mask.addcmul(self._clipped_mask, overshoot[0] + overshoot[-1] == 0)
