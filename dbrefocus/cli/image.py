"""`dbrefocus image`: write a B-mode image of one frame, or a cine.

Encoded transmits pass through the adjoint first, which amounts to conventional beamforming.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Annotated

import numpy as np
import torch
import typer
from torch import Tensor

from dbrefocus.cli.options import Device, Force, Frame, Output, Source, Track, parse_integer_list
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.acquisition.calibration import Calibration
from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.operators.fourier import FourierTransform, find_fast_fft_length
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.preprocessing.artefacts import remove_narrowband_interference
from dbrefocus.engine.runtime.progress import ProgressCallback
from dbrefocus.engine.wave.calibration.probe.autofocus import estimate_autofocus_calibration
from dbrefocus.errors import BadFrameError, InputError
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.bmode import DYNAMIC_RANGE_DB, log_compress_envelope
from dbrefocus.imaging.figure import (
    CINE_SUFFIXES,
    IMAGE_SUFFIXES,
    ImagesByTitle,
    save_cine,
    save_panels,
)
from dbrefocus.imaging.levels import ReferenceLevelTracker, measure_image_levels
from dbrefocus.imaging.stored_deviation import resample_to_grid
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.formats import open_recording
from dbrefocus.io.recording import Recording
from dbrefocus.kernels import Kernels

_ZOOM_PIXEL_COUNT = 500  # along the longer side
_DEFAULT_CINE_RATE_HZ = 15.0  # for a recording that states no frame rate
#: The range of frame rates that video players display.
_MIN_CINE_RATE_HZ = 1.0
_MAX_CINE_RATE_HZ = 50.0
_UNCERTAINTY_TITLE = "its expected error"


def image(
    source: Source,
    output: Output,
    track: Track = None,
    frame: Frame = 0,
    frames: Annotated[
        str | None, typer.Option(help="Frame indices of a cine, such as 0-19.", show_default="all")
    ] = None,
    uncertainty: Annotated[
        bool, typer.Option("--uncertainty", help="Also draw a result's expected error.")
    ] = False,
    zoom: Annotated[
        str | None, typer.Option(help="Left, right, top and bottom in mm, such as -5,5,20,30.")
    ] = None,
    dynamic_range: Annotated[float, typer.Option(help="Display range in dB.")] = DYNAMIC_RANGE_DB,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    """An output that ends in .gif or .mp4 is a cine, with a stable reference level."""
    if not 1 <= dynamic_range <= 200:
        raise InputError(f"the dynamic range must be from 1 to 200 dB, not {dynamic_range:g}")
    is_cine = output.suffix.lower() in CINE_SUFFIXES
    has_inapplicable_option = frame if is_cine else frames
    if has_inapplicable_option:
        raise InputError("a still image takes --frame, and a cine (.gif or .mp4) takes --frames")
    with (
        show_progress("Imaging") as progress,
        open_recording(source, track=track) as recording,
        write_atomically(
            output, force, source, (*IMAGE_SUFFIXES, *CINE_SUFFIXES)
        ) as temporary_path,
    ):
        if uncertainty and not recording.has_scan_value("deviation"):
            raise InputError(
                f"{source} stores no uncertainty map: "
                "create it with this version's recover and a method that draws posterior samples"
            )
        frame_indices: Sequence[int] = range(recording.n_frames) if is_cine else [frame]
        if frames:
            frame_indices = parse_integer_list("--frames", frames)
        for frame_index in frame_indices:
            recording.check_frame_index(frame_index)
        renderer = _BModeRenderer(
            recording,
            frame_indices,
            title=os.fsencode(source.name).decode(errors="replace"),  # the name may not be UTF-8
            zoom=zoom,
            has_uncertainty=uncertainty,
            range_db=dynamic_range,
            device=device,
        )
        if is_cine:
            cine_frames = renderer.render_cine(frame_indices, progress)
            rate_hz = _select_cine_rate_hz(recording.frame_period_s)
            save_cine(temporary_path, renderer.grid, cine_frames, dynamic_range, rate_hz)
        else:
            save_panels(temporary_path, renderer.grid, renderer.render_frame(frame), dynamic_range)
    print(f"Wrote {output}")


class _BModeRenderer:
    """Renders frames of a recording as log-compressed panels on one grid."""

    def __init__(
        self,
        recording: Recording,
        frame_indices: Sequence[int],
        *,
        title: str,
        zoom: str | None,
        has_uncertainty: bool,
        range_db: float,
        device: str,
    ) -> None:
        self._recording = recording
        self._title = title
        self._has_uncertainty = has_uncertainty
        self._range_db = range_db
        self._plan = Plan(recording.acquisition, "adjoint", device=device)
        self._level_tracker = ReferenceLevelTracker()
        multistatic = self._plan.multistatic
        kernels = self._plan.kernels
        grid = _build_zoom_grid(zoom, ImageGrid.from_acquisition(multistatic)) if zoom else None
        first_index = recording.find_first_nonzero_frame(frame_indices)
        if first_index is None:
            first_index = frame_indices[0]
        calibration = _find_calibration(recording, first_index, kernels)
        self._beamformer = Beamformer(multistatic, grid, calibration=calibration, device=kernels)
        self.grid = self._beamformer.grid

    def render_frame(self, frame_index: int) -> ImagesByTitle:
        """Return the frame's B-mode image, and its expected error if requested, in dB."""
        envelope = self._compute_envelope(frame_index)
        levels = measure_image_levels(envelope, self.grid.compute_pixel_indices()[0])
        reference_level = self._level_tracker(levels)
        suffix = f", frame {frame_index}" if self._recording.n_frames > 1 else ""
        panels = {self._title + suffix: envelope}
        if self._has_uncertainty:
            panels[_UNCERTAINTY_TITLE] = self._read_deviation(frame_index)
        return {
            title: log_compress_envelope(panel, reference_level, self._range_db)
            for title, panel in panels.items()
        }

    def render_cine(
        self, frame_indices: Sequence[int], progress: ProgressCallback
    ) -> Iterator[ImagesByTitle]:
        """Yield each frame's panels. An invalid frame is black, which preserves the timing."""
        black_image = torch.full(self.grid.inside.shape, -self._range_db)
        for completed_count, frame_index in enumerate(frame_indices):
            progress(completed_count / len(frame_indices))
            try:
                yield self.render_frame(frame_index)
            except BadFrameError:
                panels = {f"{self._title}, frame {frame_index}: invalid": black_image}
                if self._has_uncertainty:
                    panels[_UNCERTAINTY_TITLE] = black_image
                yield panels

    def _compute_envelope(self, frame_index: int) -> Tensor:
        recording = self._recording
        frame = remove_narrowband_interference(recording.frame(frame_index))
        if recording.is_harmonic:  # the residual fundamental would beat with the harmonic
            frame = _apply_high_pass(
                frame, recording.acquisition, 1.5 * recording.center_frequency_hz
            )
        multistatic = self._plan(frame).mean
        multistatic *= recording.compute_multistatic_gain().to(multistatic.device)[:, None]
        self._update_beamformer(frame_index)
        return self._beamformer(multistatic).abs().cpu()

    def _update_beamformer(self, frame_index: int) -> None:
        """Switch to the frame's stored calibration. A raw recording keeps the initial one."""
        calibration = self._recording.calibration(frame_index)
        if calibration and not self._beamformer.calibration.has_same_focusing(calibration):
            self._beamformer = Beamformer(
                self._plan.multistatic,
                self.grid,
                calibration=calibration,
                device=self._plan.kernels,
            )

    def _read_deviation(self, frame_index: int) -> Tensor:
        source = self._recording.source
        x_m = torch.from_numpy(source.read_array("deviation_x_m"))
        z_m = torch.from_numpy(source.read_array("deviation_z_m"))
        deviation = torch.from_numpy(source.scan_values["deviation"][frame_index]).double()
        return resample_to_grid(deviation, x_m, z_m, self.grid)


def _select_cine_rate_hz(frame_period_s: float | None) -> float:
    rate_hz = 1 / frame_period_s if frame_period_s else _DEFAULT_CINE_RATE_HZ
    return float(np.clip(rate_hz, _MIN_CINE_RATE_HZ, _MAX_CINE_RATE_HZ))


def _build_zoom_grid(zoom: str, full_grid: ImageGrid) -> ImageGrid:
    """Return the grid for `zoom`, "left,right,top,bottom" in mm, which must overlap `full_grid`."""
    try:
        left_m, right_m, top_m, bottom_m = [1e-3 * float(part) for part in zoom.split(",")]
    except ValueError:
        raise InputError(f"--zoom takes left,right,top,bottom in mm, not '{zoom}'") from None
    if not (-1 < left_m < right_m < 1 and -1 < top_m < bottom_m < 1):
        raise InputError(
            f"--zoom must run from left to right and downward, within a metre: '{zoom}'"
        )
    min_x_m, max_x_m = map(float, full_grid.x_m.aminmax())
    min_z_m, max_z_m = map(float, full_grid.z_m.aminmax())
    if left_m >= max_x_m or right_m <= min_x_m or top_m >= max_z_m or bottom_m <= min_z_m:
        extent = ",".join(f"{1e3 * edge_m:.0f}" for edge_m in (min_x_m, max_x_m, min_z_m, max_z_m))
        raise InputError(f"--zoom {zoom} lies outside the image, which spans {extent}")
    step_m = max(right_m - left_m, bottom_m - top_m) / _ZOOM_PIXEL_COUNT

    def build_axis(start_m: float, stop_m: float) -> np.ndarray:
        return np.linspace(start_m, stop_m, max(round((stop_m - start_m) / step_m), 2))

    return ImageGrid(build_axis(left_m, right_m), build_axis(top_m, bottom_m))


def _find_calibration(
    recording: Recording, frame_index: int, kernels: Kernels
) -> Calibration | None:
    """Return the stored calibration, or autofocus if the file states no pulse delay either."""
    stored_calibration = recording.calibration(frame_index)
    if stored_calibration or recording.has_pulse_peak:
        return stored_calibration
    frame = remove_narrowband_interference(recording.frame(frame_index))
    return estimate_autofocus_calibration(recording.acquisition, frame, kernels)


def _apply_high_pass(frame: Tensor, acquisition: Acquisition, cutoff_hz: float) -> Tensor:
    """Return `frame` filtered by a gain that rises linearly from 0.9 to 1.1 times `cutoff_hz`."""
    fourier = FourierTransform(acquisition, find_fast_fft_length(2 * acquisition.n_samples))
    gain = ((fourier.frequencies_hz.abs() / cutoff_hz - 0.9) / 0.2).clamp(0, 1).float()
    return fourier.compute_signal(
        fourier.compute_spectrum(frame) * gain[:, None, None], acquisition.n_samples
    )
