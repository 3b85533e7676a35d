"""`dbrefocus demo`: simulate a heart, recover it from a few transmits, and score the result."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from dbrefocus.cli.demo_tissue import run_tissue_demo
from dbrefocus.cli.options import Device, Force, Output, Seed
from dbrefocus.cli.terminal import show_progress
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.runtime.progress import ProgressCallback, make_stage_progress
from dbrefocus.engine.sequences import TRANSMIT_FAMILIES, phased_array, with_sequence
from dbrefocus.imaging import metrics
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.deviation import ImageDeviationEstimator
from dbrefocus.imaging.figure import IMAGE_SUFFIXES, save_panels
from dbrefocus.io.atomic import write_atomically
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import heart
from dbrefocus.simulation.simulator import simulate_truth_and_frame


@dataclass(frozen=True)
class MethodScore:
    """The accuracy of one method, on channel data and on the B-mode image, and its run time."""

    method: str
    backend: str
    correlation: float
    nmse_db: float
    psnr_db: float
    ssim: float
    frame_time_s: float  # one frame after planning, without posterior samples


def demo(
    output: Output = Path("demo.png"),
    family: Annotated[str, typer.Option(help=f"One of {', '.join(TRANSMIT_FAMILIES)}.")] = "random",
    count: Annotated[
        int | None, typer.Option(help="Number of transmits.", show_default="4, or 16 with --tissue")
    ] = None,
    tissue: Annotated[
        bool, typer.Option("--tissue", help="Simulate cysts under a full-wave body wall instead.")
    ] = False,
    seed: Seed = 0,
    device: Device = "cpu",
    force: Force = False,
) -> None:
    if count is None:
        count = 16 if tissue else 4
    if tissue:
        run_tissue_demo(output, family, count, seed, device, force)
    else:
        with (
            show_progress("Simulating and recovering") as progress,
            write_atomically(output, force, suffixes=IMAGE_SUFFIXES) as temporary_path,
        ):
            scores = _compare_methods(temporary_path, family, count, seed, device, progress)
        _show_scores(scores)
    print(f"Wrote {output}")


def _compare_methods(
    figure_path: Path,
    family: str,
    n_transmits: int,
    seed: int,
    device: str,
    progress: ProgressCallback,
) -> list[MethodScore]:
    """Score `tikhonov` and `wave`, and save their images with the truth and the uncertainty."""
    acquisition = with_sequence(phased_array(), family, n_transmits, seed)
    tikhonov_plan = Plan(acquisition, "tikhonov", device=device)
    wave_plan = Plan(acquisition, "wave", device=device)
    truth, noiseless_frame = simulate_truth_and_frame(
        heart(seed), acquisition, make_stage_progress(progress, 0, 2)
    )
    frame = add_noise(noiseless_frame, seed=seed)
    beamformer = Beamformer(acquisition.to_multistatic(), device=device)
    true_image = beamformer(truth)

    # These first calls also warm both plans up, so that the timed calls exclude planning.
    tikhonov_plan(frame)
    posterior = wave_plan(frame, samples=1, seed=seed, progress=make_stage_progress(progress, 1, 2))
    assert posterior.samples is not None
    deviation = ImageDeviationEstimator(beamformer)(
        beamformer.beamform_batch(posterior.samples - posterior.mean), 1
    )

    panels = {"Truth: all 80 elements": metrics.bmode_db(true_image)}
    scores = []
    for title, plan in (("Tikhonov", tikhonov_plan), ("Wave prior", wave_plan)):
        start_s = time.perf_counter()
        mean = plan(frame).mean.cpu()
        frame_time_s = time.perf_counter() - start_s
        image = beamformer(mean)
        panels[f"{title}: {n_transmits} {family} transmits"] = metrics.bmode_db(image)
        score = MethodScore(
            method=plan.method,
            backend=plan.kernels.name,
            correlation=metrics.correlation(mean, truth),
            nmse_db=metrics.nmse_db(mean, truth),
            psnr_db=metrics.compute_psnr_db(image, true_image),
            ssim=metrics.compute_ssim(image, true_image),
            frame_time_s=frame_time_s,
        )
        scores.append(score)
    reference_level = metrics.compute_image_reference_level(image)  # of the `wave` image
    panels["Uncertainty: posterior deviation"] = metrics.bmode_db(deviation, reference_level)
    save_panels(figure_path, beamformer.grid, panels, metrics.DYNAMIC_RANGE_DB)
    progress(1.0)
    return scores


def _show_scores(scores: list[MethodScore]) -> None:
    table = Table("method", "back end", "correlation", "NMSE dB", "PSNR dB", "SSIM", "s/frame")
    for score in scores:
        table.add_row(
            score.method,
            score.backend,
            f"{score.correlation:.4f}",
            f"{score.nmse_db:.1f}",
            f"{score.psnr_db:.1f}",
            f"{score.ssim:.3f}",
            f"{score.frame_time_s:.2f}",
        )
    Console().print(table)
