"""The reciprocity test: U = Uᵀ, so YHᵀ is symmetric if the encoding matrix H is correct.

U is the multistatic data and Y the frame. Aberration preserves the symmetry; noise and motion
reduce it.
"""

import math
from copy import copy
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.operators.fourier import FourierTransform
from dbrefocus.engine.tensors.arrays import DIVISION_EPSILON
from dbrefocus.engine.tensors.smoothing import compute_power

_MAX_BIN_COUNT = 48  # the strongest bins are used
_MAX_TRANSMIT_COUNT = 24  # the central transmits are used
_RIDGE = 1e-4  # relative; it keeps the fitted gains of uninformative channels bounded


class ReciprocityTest:
    """Measures the symmetry of YHᵀ for a CPU `frame` (transmit, sample, receiver)."""

    def __init__(self, acquisition: Acquisition, frame: Tensor) -> None:
        first_transmit = max(acquisition.n_transmits - _MAX_TRANSMIT_COUNT, 0) // 2
        #: The transmits that are compared.
        self.transmit_slice = slice(first_transmit, first_transmit + _MAX_TRANSMIT_COUNT)
        fourier = FourierTransform(acquisition, acquisition.n_samples)
        spectrum = fourier.compute_spectrum(frame[self.transmit_slice])
        bin_power = compute_power(spectrum).sum(dim=(1, 2))
        bins = bin_power.topk(min(_MAX_BIN_COUNT, len(spectrum) // 4)).indices
        self._spectrum = spectrum[bins]
        self._frequencies_hz = fourier.frequencies_hz[bins]
        self._set_transmits(acquisition)

    def with_transmits(self, acquisition: Acquisition) -> Self:
        """Return a copy with the delays, start times and apodization of `acquisition`."""
        result = copy(self)
        result._set_transmits(acquisition)
        return result

    def scale_transmits(self, gains: Tensor) -> Self:
        """Return a copy with the samples of each compared transmit divided by its gain."""
        result = copy(self)
        result._spectrum = self._spectrum / gains[:, None]
        return result

    def fit_transmit_gains(self) -> Tensor:
        """Return the amplitude of each compared transmit, up to a common factor.

        Entry (m, n) of YHᵀ is entry (n, m) times gain m over gain n. Each pair's ratio is a total
        least-squares estimate, which noise does not bias, and is weighted by its coherent energy.
        """
        product = self._spectrum @ (self._phasors * self._apodization).mT
        norms = self._apodization.norm(dim=1).double() + DIVISION_EPSILON
        # Dividing by the norms makes the noise equal in every entry.
        energy = compute_power(product).sum(dim=0) / norms**2
        cross_energy = (product * product.mT.conj()).sum(dim=0).abs()
        cross_energy = cross_energy / (norms[:, None] * norms) + DIVISION_EPSILON
        log_ratios = ((energy - energy.T) / (2 * cross_energy)).asinh()
        log_ratios = log_ratios + (norms / norms[:, None]).log()
        weights = (cross_energy**3 / (energy * energy.T + DIVISION_EPSILON)).fill_diagonal_(0)
        laplacian = weights.sum(dim=1).diag() - weights
        inverse = torch.linalg.pinv(laplacian, rtol=_RIDGE, hermitian=True)
        log_gains = inverse @ (weights * log_ratios).sum(dim=1)
        return log_gains.clamp(-10, 10).exp().float()

    def equalise_receivers(self) -> Self:
        """Return a copy with the complex gain on each receiver that makes YHᵀ most symmetric.

        The gains model any difference between an element's transmit and receive responses.
        """
        spectrum = self._spectrum.to(torch.cdouble)
        matrix = (self._phasors * self._apodization).to(torch.cdouble)
        # The squared asymmetry is a quadratic form in the gains.
        energy_form = ((spectrum.mH @ spectrum) * (matrix.mH @ matrix)).sum(dim=0)
        cross_form = ((spectrum.mH @ matrix) * (matrix.mH @ spectrum)).sum(dim=0)
        energy = energy_form.diagonal()
        ridge = _RIDGE * (energy + energy.mean()) + DIVISION_EPSILON
        # Minimise it subject to a fixed energy-weighted mean of the gains.
        gains = torch.linalg.solve(energy_form - cross_form + ridge.diag(), energy)
        gains = gains / (gains.abs().max() + DIVISION_EPSILON)
        result = copy(self)
        result._spectrum = self._spectrum * gains.to(torch.cfloat)
        return result

    def compute_correlation(
        self, is_moving: bool = False, pair_mask: Tensor | None = None
    ) -> float:
        """Return the off-diagonal correlation of YHᵀ with its transpose; 1 if it is symmetric.

        Args:
            is_moving: Allow each pair of transmits a separate phase, as a moving scene needs.
            pair_mask: (transmit, transmit): the pairs to include. By default, all.
        """
        cross_energy, energy = self._compute_pair_energies(self._apodization)
        pair_weights = 1 if pair_mask is None else pair_mask
        cross_energy = cross_energy.triu(1) * pair_weights
        energy = energy.triu(1) * pair_weights
        coherent_energy = cross_energy.abs() if is_moving else cross_energy.real
        return float(coherent_energy.sum() / (energy.sum() + DIVISION_EPSILON))

    def compute_correlation_by_offset(self, transmit_aperture: Tensor | float = 1.0) -> Tensor:
        """Return the moving-scene correlation of transmits that are 1, 2, ... indices apart.

        `transmit_aperture` (transmit, element) multiplies the apodization.
        """
        if isinstance(transmit_aperture, Tensor):
            transmit_aperture = transmit_aperture[self.transmit_slice]
        cross_energy, energy = self._compute_pair_energies(self._apodization * transmit_aperture)
        correlations = [
            cross_energy.diagonal(offset).abs().sum()
            / (energy.diagonal(offset).sum() + DIVISION_EPSILON)
            for offset in range(1, len(energy) // 2 + 1)
        ]
        return torch.stack(correlations)

    def _set_transmits(self, acquisition: Acquisition) -> None:
        lags_s = torch.from_numpy(acquisition.delays_s - acquisition.start_times_s[:, None])
        cycles = self._frequencies_hz[:, None, None] * lags_s[self.transmit_slice]
        self._phasors = torch.exp(-2j * math.pi * cycles).to(torch.cfloat)
        self._apodization = torch.from_numpy(acquisition.apodization)[self.transmit_slice].float()

    def _compute_pair_energies(self, apodization: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inner product and the mean energy of entries (m, n) and (n, m) of YHᵀ."""
        product = self._spectrum @ (self._phasors * apodization).mT
        energy = compute_power(product).sum(dim=0)
        return (product * product.mT.conj()).sum(dim=0), (energy + energy.T) / 2
