"""The interface between the wave method and any model of wave propagation.

G maps a complex reflectivity image to multistatic spectra, and H encodes those into a frame. The
solver, the posterior and the searches see G only through `ScatteringOperator`.

Shapes: images are (batch, row, column), frames (batch, transmit, sample, receiver), and multistatic
spectra (batch, band bin, element, receiver). Every adjoint counts each stored bin once.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import torch
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.band import Band
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.kernels import Kernels

#: The indices of a uniform medium's two terms.
SOUND_SPEED_INDEX, PULSE_DELAY_INDEX = range(2)


class FrameOperator(Protocol):
    """HG: from images to frames, and back."""

    def forward(self, images: Tensor) -> Tensor: ...

    def adjoint(self, frames: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class PixelGrid:
    """An operator's pixels. Each map is (row, column), and is zero outside the field of view."""

    positions_m: Tensor  # (row, column, xyz)
    field_of_view_mask: Tensor  # boolean: the pixel's echo reaches the record
    obliquity_cosine: Tensor  # of the angle off the axis of the element that faces it best
    echo_energy: Tensor  # that a unit pixel puts into the multistatic data
    receive_energy: Tensor  # the same, for each unit of transmit intensity at the pixel
    echo_sample_indices: Tensor  # the sample of the frame at the middle of its echo
    #: A scalar: how even the transmit intensity is along a row. It is 0.9 for codes, and 0.4 for
    #: two focused beams.
    transmit_uniformity: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.field_of_view_mask.shape

    def sample_at_echo_times(self, depth_profile: Tensor) -> Tensor:
        """Return `depth_profile` (sample,) at the middle of each pixel's echo, as (row, column)."""
        return depth_profile.take(self.echo_sample_indices)


@dataclass(frozen=True)
class BeamformingOptions:
    """How elements are weighted. `Beamformer` documents both options."""

    apodize: bool = True
    pressure_field: bool = False


class MultistaticBeamformer(Protocol):
    """Focuses multistatic data on a display grid, with no read on the host."""

    frequencies_hz: Tensor  # (bin,), on the CPU

    def compute_pair_spectra(self, frames: Tensor) -> Tensor:
        """Return (batch, pair, bin) from multistatic `frames`, in any order of the pairs."""

    def form_images(self, spectra: Tensor, medium: MediumState | None) -> Tensor:
        """Return complex images, focused through `medium` or else the calibration's own map."""


class Illumination(Protocol):
    """The intensity that other transmits would bring to a subset of the pixels."""

    @property
    def pixel_indices(self) -> Tensor:
        """Flat indices into an image, in any shape."""

    def compute_intensity(self, candidates: Acquisition) -> Tensor:
        """Return (candidate transmit, pixel), with the pixels flattened."""


class UniformMediumLinearisation(Protocol):
    """G on the strongest pixels, as a function of the speed of sound and the pulse delay."""

    pixel_mask: Tensor  # boolean (row, column): the pixels that it models

    def compute_spectra_and_derivatives(self, image: Tensor) -> list[Tensor]:
        """Return Gρ for ideal elements, and its derivative by each of the medium's terms.

        Each is (decimated band bin, element, receiver). The terms are the logarithm of the speed,
        and the pulse delay in periods.
        """

    def update_medium(self, step: Tensor) -> tuple[float, float]:
        """Add `step` to both terms. Return the new speed in m/s and pulse delay in s."""

    def build_frame_operator(self, calibration: Calibration) -> FrameOperator:
        """Return HG in the present medium, with the element terms of `calibration`."""


class SlownessLinearisation(Protocol):
    """G on the strongest pixels, as a function of the slowness map."""

    pixel_mask: Tensor  # boolean (row, column): the pixels that it models
    calibration: Calibration  # with the map's size
    full_depth_phase_rad: float  # of a path through the whole map, were the slowness to double

    def build_frame_operator(self, slowness: Tensor) -> FrameOperator:
        """Return HG through `slowness`, and make that the point of linearisation."""

    def compute_gradient(self, image: Tensor, weighted_residuals: Tensor) -> Tensor:
        """Return the direction in the map that lowers the misfit of `image`."""


class ScatteringOperator(ABC):
    """G and HG for one encoding, band and calibration. An instance never changes.

    The constructor takes `(encoding, band, calibration)`. Planning may read values on the host;
    `with_medium` and the methods that take images, frames or spectra must not.
    """

    #: True if `with_medium` works. The slowness map is then an input of each frame, and a new map
    #: needs no new operator, beamformer or CUDA graph.
    accepts_medium: ClassVar[bool] = False
    grid: PixelGrid

    def __init__(self, encoding: Encoding, band: Band, calibration: Calibration) -> None:
        self.encoding = encoding
        self.band = band
        self.calibration = calibration

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Return the frames HG·images."""

    @abstractmethod
    def adjoint(self, frames: Tensor) -> Tensor:
        """Return the images (HG)ᴴ·frames."""

    @abstractmethod
    def scatter(self, images: Tensor) -> Tensor:
        """Return the multistatic spectra G·images."""

    @abstractmethod
    def scatter_adjoint(self, spectra: Tensor) -> Tensor:
        """Return the images Gᴴ·spectra."""

    @abstractmethod
    def compute_normal_diagonal(self, variance_by_depth: Tensor) -> Tensor:
        """Return the diagonal of (HG)ᴴW(HG) as (row, column), for W = 1 / `variance_by_depth`.

        `variance_by_depth` is (sample,). An approximation is enough.
        """

    @abstractmethod
    def compute_element_intensities(self, pixel_indices: Tensor) -> Tensor:
        """Return (element, pixel) on the CPU: each element's one-way intensity at those pixels."""

    @classmethod
    @abstractmethod
    def create_beamformer(
        cls,
        multistatic: Acquisition,
        grid: ImageGrid,
        calibration: Calibration,
        options: BeamformingOptions,
        kernels: Kernels,
    ) -> MultistaticBeamformer:
        """Return a beamformer that focuses with this model of propagation."""

    def with_calibration(self, calibration: Calibration) -> Self:
        """Return the operator for another calibration. Override this to share tables."""
        return type(self)(self.encoding, self.band, calibration)

    def with_encoding(self, encoding: Encoding) -> Self:
        """Return the operator for other transmits, whose `lag_range` is the same."""
        return type(self)(encoding, self.band, self.calibration)

    def with_medium(self, medium: MediumState) -> Self:
        """Return the operator with `medium` in place of the calibration's slowness map."""
        raise NotImplementedError(f"{type(self).__name__}.accepts_medium is False")

    @property
    def illumination(self) -> Illumination | None:
        """What a `TransmitChooser` needs; None if the operator does not provide it."""
        return None

    def linearise_uniform_medium(self, strength: Tensor) -> UniformMediumLinearisation | None:
        """Return what the search for the elements and the speed needs; None to skip that search.

        `strength` (row, column) is each pixel's part of the weighted echo energy.
        """
        return None

    @property
    def supports_slowness_search(self) -> bool:
        """Whether `linearise_slowness` works for this acquisition."""
        return False

    def linearise_slowness(self, strength: Tensor) -> SlownessLinearisation:
        """Return what the search for a slowness map needs. `strength` is as above."""
        raise NotImplementedError(f"{type(self).__name__}.supports_slowness_search is False")
