"""Figures of B-mode panels, saved as an image or a cine."""

from collections.abc import Iterable, Iterator, Mapping
from io import BytesIO
from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from dbrefocus.imaging.beamformer import ImageGrid
from dbrefocus.imaging.cine import write_gif, write_mp4

IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".webp", ".pdf", ".svg"
CINE_SUFFIXES = ".gif", ".mp4"
#: Images in decibels, keyed by panel title.
ImagesByTitle = Mapping[str, Tensor]


class BModePanels:
    """A row of `panel_count` images in `figure`, with one grey scale and axes in millimetres."""

    def __init__(self, figure: Figure, grid: ImageGrid, panel_count: int, range_db: float) -> None:
        left, right = 1e3 * float(grid.x_m[0]), 1e3 * float(grid.x_m[-1])
        top, bottom = 1e3 * float(grid.z_m[0]), 1e3 * float(grid.z_m[-1])
        aspect = min(max((bottom - top) / (right - left), 0.4), 2.0)
        width_in = min(6.5 / aspect, 6.5, 17 / panel_count)
        figure.set_size_inches(width_in * panel_count + 1.6, width_in * aspect + 1)
        figure.set_layout_engine("compressed")
        self._axes = figure.subplots(1, panel_count, sharey=True, squeeze=False)[0]
        placeholder = np.full((1, 1), -range_db)
        extent = left, right, bottom, top
        self._images = [
            axes.imshow(placeholder, cmap="gray", vmin=-range_db, vmax=0, extent=extent)
            for axes in self._axes
        ]
        for axes in self._axes:
            axes.set_xlabel("x (mm)")
        self._axes[0].set_ylabel("depth (mm)")
        figure.colorbar(self._images[0], ax=self._axes, label="dB")

    def set_images(self, panels_db: ImagesByTitle) -> None:
        """Show `panels_db` and their titles, from left to right."""
        for axes, image, (title, image_db) in zip(
            self._axes, self._images, panels_db.items(), strict=False
        ):
            image.set_data(image_db.cpu().numpy())
            axes.set_title(title, parse_math=False)


def save_panels(path: Path, grid: ImageGrid, panels_db: ImagesByTitle, range_db: float) -> None:
    """Save `panels_db` as one figure, with a grey scale from −`range_db` to 0."""
    figure = Figure()
    BModePanels(figure, grid, len(panels_db), range_db).set_images(panels_db)
    save_figure(path, figure)


def save_figure(path: Path, figure: Figure) -> None:
    """Save `figure` in the format of the suffix of `path`, or as PNG if that is unknown."""
    suffix = path.suffix.lower() if path.suffix.lower() in IMAGE_SUFFIXES else ".png"
    # Pillow's JPEG and TIFF encoders write to a file's descriptor, and ignore a short write.
    with BytesIO() as encoded:
        figure.savefig(encoded, format=suffix[1:], dpi=110, bbox_inches="tight")
        path.write_bytes(encoded.getvalue())


def save_cine(
    path: Path, grid: ImageGrid, frames: Iterable[ImagesByTitle], range_db: float, rate_hz: float
) -> None:
    """Save `frames` at `rate_hz`, as a GIF if `path` ends in .gif and otherwise as an MP4."""
    write_video = write_gif if path.suffix.lower() == ".gif" else write_mp4
    write_video(path, _render_frames(grid, frames, range_db), rate_hz)


def _render_frames(
    grid: ImageGrid, frames: Iterable[ImagesByTitle], range_db: float
) -> Iterator[Image.Image]:
    """Yield greyscale images of even width and height, as video encoders require."""
    figure = Figure(dpi=100)
    canvas = FigureCanvasAgg(figure)
    panels = None
    for panels_db in frames:
        if panels is None:
            panels = BModePanels(figure, grid, len(panels_db), range_db)
        panels.set_images(panels_db)
        canvas.draw()
        figure.set_layout_engine("none")  # or else a longer title would move the panels
        image = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("L")
        yield image.crop((0, 0, image.width // 2 * 2, image.height // 2 * 2))
