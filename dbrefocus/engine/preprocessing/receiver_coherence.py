"""Telling echoes from noise of the same spectrum: nearby receivers share only the echoes."""

import torch
from torch import Tensor

from dbrefocus.engine.tensors.smoothing import compute_power

_MAX_TRANSMIT_COUNT = 8  # that are examined
_DEPTH_WINDOW_COUNT = 6
_RECEIVER_LAGS = 1, 2  # a diffuse field's coherence can cross zero at either, but not at both
#: In squared standard errors. Noise showed up to 6; speckle on 32 elements and 140 samples shows 11
#: to 320, and more in proportion to the frame's size.
_MIN_COHERENCE_SCORE = 15.0
_POWER_FLOOR = 1e-8  # for a frame of about unit power


def detect_receiver_coherence(frame: Tensor) -> Tensor:
    """Return whether nearby receivers correlate significantly, at some depth or over all.

    `frame` is (transmit, sample, receiver), at about unit power. The result is a boolean scalar,
    and nothing is read on the host.
    """
    values = frame[:: -(-len(frame) // _MAX_TRANSMIT_COUNT)]
    values = values * (compute_power(values).mean(dim=(0, 2), keepdim=True) + _POWER_FLOOR).rsqrt()
    values = values[:, values.shape[1] % _DEPTH_WINDOW_COUNT :]
    windows = values.unflatten(1, (_DEPTH_WINDOW_COUNT, -1))
    scores = [values.real.new_zeros(1)]
    for lag in (lag for lag in _RECEIVER_LAGS if lag < frame.shape[2]):
        products = (windows[..., lag:] * windows[..., :-lag].conj()).sum(dim=2)
        by_window = products.transpose(0, 1).flatten(1)  # (window, transmit and receiver)
        observations = torch.cat([by_window, by_window.mean(dim=0, keepdim=True)])
        means = observations.mean(dim=1, keepdim=True)
        variances = compute_power(observations - means).mean(dim=1) + _POWER_FLOOR
        scores.append(compute_power(means[:, 0]) * (observations.shape[1] - 1) / variances)
    return torch.cat(scores).amax() > _MIN_COHERENCE_SCORE
