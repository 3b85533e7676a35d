"""Selects and caches the cheapest implementations of G and HG: pairwise, or through patches."""

from functools import cached_property

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.interface import FrameOperator
from dbrefocus.engine.operators.ray.aberration import compute_distortion
from dbrefocus.engine.operators.ray.field_of_view import FieldOfView
from dbrefocus.engine.operators.ray.frame_operators import (
    MultistaticFrameOperator,
    PatchFrameOperator,
)
from dbrefocus.engine.operators.ray.illumination import RayIllumination
from dbrefocus.engine.operators.ray.patches.operator import PatchOperator
from dbrefocus.engine.operators.ray.patches.partition import (
    Partition,
    choose_multistatic_partition,
    estimate_pairwise_cost_ns,
    partition_pixels,
)
from dbrefocus.engine.operators.ray.paths import BasebandSampling
from dbrefocus.engine.operators.ray.scattering import (
    MultistaticScattering,
    build_multistatic_sampling,
)

#: The fraction of a one-way path's power that the solver's patches may miss, divided by the pulse's
#: power at the edge of its band. Noise narrows the band, and also masks a coarser fit. A quarter of
#: this gains 0.05 dB at most, and three times as much loses 0.12 dB.
_RELATIVE_TOLERANCE = 0.16
_MAX_EDGE_POWER = 0.01  # caps the pulse's power in that rule
_MULTISTATIC_TOLERANCE_FACTOR = 0.1  # for the single pass that gives multistatic data
#: A factor for a slowness map, which is itself accurate to about −12 dB. Full-wave body walls then
#: lose 0.001 in correlation, and take 40% of the time.
_ABERRATION_TOLERANCE_FACTOR = 12
_ENCODING_NS = 3.0  # to encode each multistatic value, in addition to the costs in `partition`


class RayTables:
    """The paths and operators for one probe, pulse, medium and time support.

    They do not depend on the transmits. Each operator is built on first use.

    Attributes:
        field_of_view: The paths in the calibration's uniform medium.
        paths: The same, distorted by the slowness map if the calibration has one.
    """

    def __init__(
        self,
        encoding: Encoding,
        band: Band,
        calibration: Calibration,
        field_of_view: FieldOfView | None = None,
    ) -> None:
        """Pass `field_of_view` to reuse one that was built for `calibration.medium`."""
        self._encoding = encoding
        self.band = band
        if field_of_view is None:
            field_of_view = FieldOfView.from_encoding(encoding, band, *calibration.medium)
        self.field_of_view = field_of_view
        self.paths = field_of_view
        edge_power = float(band.pulse_spectrum[[0, -1]].min()) ** 2
        self._tolerance = _RELATIVE_TOLERANCE * min(edge_power, _MAX_EDGE_POWER)
        if calibration.has_aberration:
            expanded = field_of_view.expand_symmetry()
            distortion = compute_distortion(
                encoding.acquisition, calibration, expanded.positions_m, expanded.amplitude
            )
            self.paths = expanded.apply_distortion(encoding, band, distortion)
            self._tolerance *= _ABERRATION_TOLERANCE_FACTOR
        self._multistatic_sampling = build_multistatic_sampling(encoding, band)
        self._frame_sampling = _build_frame_sampling(encoding, band)
        #: By transmit count; None where HG is cheaper through the multistatic data.
        self._patch_operators: dict[int, PatchOperator | None] = {}

    @cached_property
    def scattering(self) -> MultistaticScattering:
        """G for ideal elements."""
        partition = self._multistatic_partition
        if partition is None:
            return MultistaticScattering.from_field_of_view(self._encoding, self.band, self.paths)
        patch_operator = PatchOperator(
            self._encoding.kernels,
            self.paths,
            self._multistatic_sampling,
            partition,
            tolerance=self._tolerance * _MULTISTATIC_TOLERANCE_FACTOR,
            gain=self.band.pulse_spectrum,
        )
        return MultistaticScattering(self._encoding, self.band, patch_operator)

    @cached_property
    def illumination(self) -> RayIllumination:
        """One object for all encodings that share the tables, so that it can be a cache key."""
        return RayIllumination(self.field_of_view.row_subsample, self.band)

    def build_frame_operator(self, encoding: Encoding, calibration: Calibration) -> FrameOperator:
        """Return HG with the element terms of `calibration`.

        `encoding` must have the same support as the one that the constructor received.
        """
        transmit_count = encoding.acquisition.n_transmits
        if transmit_count not in self._patch_operators:
            self._patch_operators[transmit_count] = self._build_patch_operator(transmit_count)
        patch_operator = self._patch_operators[transmit_count]
        if patch_operator is not None:
            return PatchFrameOperator(encoding, self.band, patch_operator, calibration)
        scattering = self.scattering.with_calibration(calibration)
        return MultistaticFrameOperator(encoding, self.band, scattering)

    @cached_property
    def _multistatic_partition(self) -> Partition | None:
        return choose_multistatic_partition(self.paths, self._multistatic_sampling)

    def _build_patch_operator(self, transmit_count: int) -> PatchOperator | None:
        """Return the patches for HG, or None if G followed by H costs no more."""
        if self._multistatic_partition is None:
            scattering_ns = estimate_pairwise_cost_ns(self.paths, self._multistatic_sampling)
        else:
            scattering_ns = self._multistatic_partition.cost_ns
        encoding_ns = _ENCODING_NS * len(self.paths.amplitude) ** 2 * len(self.band.bins)
        partition = partition_pixels(self.paths, self._frame_sampling, transmit_count)
        if partition.cost_ns >= scattering_ns + encoding_ns:
            return None
        return PatchOperator(
            self._encoding.kernels,
            self.paths,
            self._frame_sampling,
            partition,
            tolerance=self._tolerance,
            gain=self.band.pulse_spectrum,
        )


def _build_frame_sampling(encoding: Encoding, band: Band) -> BasebandSampling:
    """Return the sampling of encoded echoes, which allows for the transmit delays."""
    rate_hz = encoding.acquisition.sampling_frequency_hz
    min_lag_samples, max_lag_samples = encoding.lag_range
    return BasebandSampling(
        encoding.acquisition,
        band,
        bin_width_hz=encoding.fourier.bin_width_hz,
        start_s=encoding.multistatic.start_times_s[0] - encoding.margin_samples / rate_hz,
        transmit_delay_range_s=(min_lag_samples / rate_hz, max_lag_samples / rate_hz),
    )
