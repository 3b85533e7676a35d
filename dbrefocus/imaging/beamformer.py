"""Delay-and-sum beamforming of multistatic data, or of a frame as it was recorded."""

from dataclasses import replace
from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.geometry import check_axes
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.encoding import Encoding
from dbrefocus.engine.operators.interface import BeamformingOptions
from dbrefocus.engine.operators.medium import MediumState
from dbrefocus.engine.operators.registry import get_operator_type
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.imaging.matched_filter import MatchedFilter
from dbrefocus.kernels import Kernels, select_kernels

__all__ = ["Beamformer", "ImageGrid"]


class Beamformer:
    """Forms complex (row, column) images. Build it once, and call it for each frame.

    Rows lie at `grid.z_m` and columns at `grid.x_m`, in metres. An image's magnitude is the
    envelope, which `dbrefocus.imaging.metrics.bmode_db` converts to decibels.

    Args:
        acquisition: The description of the frames. For recovered data, pass `Plan.multistatic`.
        grid: The pixels. The default is `ImageGrid.from_acquisition`, over the recorded depths.
        calibration: The calibration to focus through, such as `Recovery.calibration`. It is copied.
            The default has the acquisition's speed of sound and pulse delay.
        apodize: Give an element less weight the more oblique its path to a pixel is.
        pressure_field: As in the paper, weight transmit elements by their pressure at the pixel,
            and give receive elements full weight.
        matched_filter: Reject noise outside the pulse's band, at some cost in axial resolution.
        device: Where to compute: a torch device, its name, or a `Kernels`.

    Attributes:
        acquisition: The description of the frames that a call takes.
        multistatic: That of the frames that `beamform_batch` takes, with the calibration's speed.
        grid: The pixels.
        calibration: The calibration in use.
        kernels: The kernels in use, and their device.
    """

    @use_default_torch_modes()
    def __init__(
        self,
        acquisition: Acquisition,
        grid: ImageGrid | None = None,
        *,
        calibration: Calibration | None = None,
        apodize: bool = True,
        pressure_field: bool = False,
        matched_filter: bool = True,
        device: str | torch.device | Kernels = "cpu",
    ) -> None:
        check_axes(acquisition)
        self.acquisition = acquisition
        self.kernels = select_kernels(device)
        if calibration is None:
            calibration = Calibration.from_acquisition(acquisition)
        self.calibration = Calibration.validate_and_copy(calibration, acquisition)
        self.multistatic = replace(
            acquisition.to_multistatic(), sound_speed_m_s=self.calibration.sound_speed_m_s
        )
        self.grid = grid or ImageGrid.from_acquisition(self.multistatic)
        self._multistatic_beamformer = get_operator_type().create_beamformer(
            self.multistatic,
            self.grid,
            self.calibration,
            BeamformingOptions(apodize=apodize, pressure_field=pressure_field),
            self.kernels,
        )
        self._matched_filter: MatchedFilter | None = None
        if matched_filter:
            self._matched_filter = MatchedFilter(
                self._multistatic_beamformer.frequencies_hz,
                acquisition.demodulation_frequency_hz,
                self.kernels.device,
            )

    @use_default_torch_modes()
    def __call__(self, frame: Tensor | ArrayLike) -> Tensor:
        """Return the complex (row, column) image of one frame, on the beamformer's device.

        Encoded transmits first pass through the encoding's adjoint, which is equivalent to
        conventional beamforming.

        Args:
            frame: (transmit, sample, receiver), on any device. For multistatic data, the transmits
                are the elements. IQ data are complex, or have I and Q along a fourth axis.

        Raises:
            InputError: `frame` does not match `acquisition`, or is not finite.
        """
        frames = self.acquisition.convert_frame(frame, self.kernels.device)[None]
        multistatic_frames = self._encoding.adjoint(frames) if self._is_encoded else frames
        return self.beamform_batch(multistatic_frames)[0]

    @use_default_torch_modes()
    def beamform_batch(self, frames: Tensor, medium: MediumState | None = None) -> Tensor:
        """Return complex (batch, row, column) images, with no validation or read on the host.

        Args:
            frames: Multistatic data as (batch, element, sample, receiver), in single precision on
                the beamformer's device. The first frame determines the matched filter for all.
            medium: If given, it replaces the calibration's slowness map.
        """
        spectra = self._multistatic_beamformer.compute_pair_spectra(frames)
        if self._matched_filter:
            self._matched_filter.filter_spectra_(spectra)
        return self._multistatic_beamformer.form_images(spectra, medium)

    @cached_property
    def _is_encoded(self) -> bool:
        return not self.acquisition.is_equal_to(self.acquisition.to_multistatic())

    @cached_property
    def _encoding(self) -> Encoding:
        return Encoding(self.acquisition, self.kernels)
