"""The wave method's forward model: y = H(Gρ + e) + noise, for a reflectivity ρ."""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import TRUST_DEPTH_COUNT, Calibration
from dbrefocus.engine.operators.interface import ScatteringOperator
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.operators.motion import VelocityBasis
from dbrefocus.engine.preprocessing.measurement import Measurement
from dbrefocus.engine.tensors.smoothing import make_triangular_windows
from dbrefocus.engine.wave.forward.layers import ToeplitzComponent
from dbrefocus.engine.wave.forward.velocity import VelocityConverter, build_velocity_grid
from dbrefocus.engine.wave.forward.weighting import Weighting, Whitener

_MIN_VALID_FRACTION = 1e-6  # of a depth's values; it keeps the variance finite where there are none


class ForwardModel:
    """A scattering operator, with the weights that its calibration implies. It never changes."""

    def __init__(self, operator: ScatteringOperator) -> None:
        self.encoding = encoding = operator.encoding
        self.band = operator.band
        self.whitener = Whitener(encoding, operator.band)
        #: H within the band, as (band bin, transmit, element).
        self.band_matrix = encoding.matrix[operator.band.bins]
        transmit_times = torch.from_numpy(encoding.acquisition.normalised_transmit_times)
        #: (transmit,): the times of the transmits, from −1 to 1.
        self.normalised_transmit_times = transmit_times.to(encoding.kernels.device, torch.float32)
        self._set_operator(operator)

    def with_calibration(self, calibration: Calibration) -> Self:
        """Return the model for another calibration. It shares every table that still applies."""
        model = copy(self)
        model._set_operator(self.operator.with_calibration(calibration))
        return model

    def with_medium(self, medium: MediumState | None) -> Self:
        """Return the model for one frame's `medium`, if any, with no read on the host."""
        if medium is None:
            return self
        model = copy(self)
        model.operator = self.operator.with_medium(medium)
        return model

    def encode_spectra(self, multistatic_spectra: Tensor) -> Tensor:
        """Return the frames H·spectra, for spectra (batch, band bin, element, receiver)."""
        encoding = self.encoding
        spectra = encoding.kernels.matmul(self.band_matrix, multistatic_spectra)
        return encoding.fourier.compute_signal(
            spectra, encoding.acquisition.n_samples, self.band.bins
        )

    def compute_data_weights(
        self, measurement: Measurement, residual: Tensor | None = None
    ) -> Tensor:
        """Return each value's weight from 0 to 1, shaped like the frame.

        A clipped value counts only if a `residual` shows that the fit falls short of it.
        """
        if residual is None:
            return measurement.valid_mask * self._receive_weights
        return measurement.compute_active_set(residual) * self._receive_weights

    def compute_normal_diagonal(self, weighting: Weighting) -> Tensor:
        """Return the diagonal of (HG)ᴴW(HG), as (row, column)."""
        valid_fraction = weighting.weights.square().mean(dim=(0, 2))
        variance_by_depth = weighting.variance / (valid_fraction + _MIN_VALID_FRACTION)
        return self.operator.compute_normal_diagonal(variance_by_depth)

    def _set_operator(self, operator: ScatteringOperator) -> None:
        encoding, band, device = self.encoding, self.band, self.encoding.kernels.device
        self.operator = operator
        self.grid = operator.grid
        self.calibration = calibration = operator.calibration

        def to_device(values: object) -> Tensor:
            return torch.as_tensor(values).to(device, torch.float32)

        self.reciprocal_gains = calibration.compute_reciprocal_gains(device)
        self._receive_weights = to_device(calibration.receive_weights)
        self.transmit_gain_magnitudes = to_device(calibration.transmit_gains).abs()
        depth_windows = make_triangular_windows(
            TRUST_DEPTH_COUNT, encoding.acquisition.n_samples, device
        )
        #: (row, column): the factor on the fitted reflectivity.
        self.image_gains = self.grid.sample_at_echo_times(
            to_device(calibration.image_gains) @ depth_windows
        )

        self.toeplitz_component: ToeplitzComponent | None = None
        if calibration.layering:
            self.toeplitz_component = ToeplitzComponent(encoding, band, calibration)
        self.velocity_basis: VelocityBasis | None = None
        self.velocity_converter: VelocityConverter | None = None
        if calibration.largest_shift_s:
            self.velocity_basis = VelocityBasis(encoding, band, calibration.largest_shift_s)
            if velocity_grid := build_velocity_grid(encoding.acquisition):
                self.velocity_converter = VelocityConverter(operator, velocity_grid)
