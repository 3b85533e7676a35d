"""The paper's four metrics, the B-mode compression that two of them use, and cyst contrast."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from skimage.metrics import structural_similarity
from torch import Tensor

from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.imaging import bmode
from dbrefocus.imaging.bmode import DYNAMIC_RANGE_DB as DYNAMIC_RANGE_DB


def correlation(estimate: Tensor, truth: Tensor) -> float:
    """Return |⟨estimate, truth⟩| over both norms: 1 if they differ only by a complex gain."""
    estimate, truth = _flatten_to_cdouble(estimate, truth)
    norms = estimate.norm() * truth.norm()
    return float(torch.vdot(estimate, truth).abs() / norms) if norms else 0.0


def nmse_db(estimate: Tensor, truth: Tensor, compensate_gain: bool = False) -> float:
    """Return ‖estimate − truth‖² / ‖truth‖² in dB.

    With `compensate_gain`, `estimate` is first scaled by the least-squares complex gain.
    """
    estimate, truth = _flatten_to_cdouble(estimate, truth)
    if compensate_gain and estimate.any():
        estimate = estimate * torch.vdot(estimate, truth) / estimate.norm() ** 2
    return float(20 * torch.log10((estimate - truth).norm() / truth.norm()))


def compute_channel_metrics(estimate: Tensor, truth: Tensor) -> dict[str, float]:
    """Return the paper's two gain-invariant metrics, and the NMSE without gain compensation."""
    return {
        "correlation": correlation(estimate, truth),
        "nmse_db": nmse_db(estimate, truth, compensate_gain=True),
        "unscaled_nmse_db": nmse_db(estimate, truth),
    }


def compute_image_reference_level(image: Tensor) -> float:
    """Return the envelope that B-mode shows as 0 dB: its 99.99th percentile."""
    return float(bmode.compute_reference_level(image.abs()))


def bmode_db(
    image: Tensor, white: float | None = None, range_db: float = DYNAMIC_RANGE_DB
) -> Tensor:
    """Return the log envelope of a complex image, from −`range_db` to 0, on the CPU.

    `white` is the envelope shown as 0 dB. By default it is the image's 99.99th percentile.
    """
    reference_level = white or compute_image_reference_level(image)
    return bmode.log_compress_envelope(image.abs(), reference_level, range_db).cpu()


def compute_psnr_db(image: Tensor, truth: Tensor) -> float:
    """Return the peak signal-to-noise ratio between the B-modes of two complex images."""
    error_db = (bmode_db(image) - bmode_db(truth)).double()
    return float(10 * torch.log10(DYNAMIC_RANGE_DB**2 / error_db.square().mean()))


def compute_ssim(image: Tensor, truth: Tensor) -> float:
    """Return the structural similarity of two complex images' B-modes, with black at zero."""
    reference = (bmode_db(truth) + DYNAMIC_RANGE_DB).numpy()
    estimate = (bmode_db(image) + DYNAMIC_RANGE_DB).numpy()
    return float(structural_similarity(reference, estimate, data_range=DYNAMIC_RANGE_DB))


def compute_cyst_gcnr(image: Tensor, grid: ImageGrid, cysts_m: ArrayLike) -> float:
    """Return the mean generalised contrast-to-noise ratio of cysts against surrounding rings.

    Each ratio is one minus the overlap of the two regions' log-envelope histograms. `cysts_m` has
    one row of (x, z, radius) for each cyst.
    """
    range_db = 70
    envelope_db = bmode_db(image, range_db=range_db)

    def compute_histogram(mask: Tensor) -> Tensor:
        return envelope_db[mask].histc(bins=35, min=-range_db, max=0) / mask.sum()

    ratios = []
    for x_m, z_m, radius_m in np.asarray(cysts_m):
        relative_radii = torch.hypot(grid.x_m - x_m, grid.z_m[:, None] - z_m) / radius_m
        cyst_histogram = compute_histogram(relative_radii < 0.75)
        ring_histogram = compute_histogram((relative_radii > 1.2) & (relative_radii < 1.6))
        ratios.append(1 - float(cyst_histogram.minimum(ring_histogram).sum()))
    return float(np.mean(ratios))


def _flatten_to_cdouble(estimate: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    if estimate.shape != truth.shape:
        raise ValueError(
            f"shapes differ: estimate is {tuple(estimate.shape)} and truth is {tuple(truth.shape)}"
        )
    return estimate.cpu().to(torch.cdouble).flatten(), truth.cpu().to(torch.cdouble).flatten()
