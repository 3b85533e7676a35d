"""`dbrefocus demo --tissue`: recover cysts under a body wall from a full-wave simulation."""

from pathlib import Path

from dbrefocus.cli.terminal import show_progress, show_table
from dbrefocus.engine.plan import Plan
from dbrefocus.engine.runtime.progress import make_stage_progress
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging import metrics
from dbrefocus.imaging.beamformer import Beamformer
from dbrefocus.imaging.figure import IMAGE_SUFFIXES, save_panels
from dbrefocus.io.atomic import write_atomically
from dbrefocus.simulation.body import make_abdominal_array, make_body_phantom
from dbrefocus.simulation.fullwave import simulate_fullwave
from dbrefocus.simulation.noise import add_noise

_SNR_DB = 20


def run_tissue_demo(
    output_path: Path, family: str, n_transmits: int, seed: int, device: str, force: bool
) -> None:
    """Save and score two images: noiseless from all elements, and recovered with calibration."""
    probe = make_abdominal_array()
    plan = Plan(with_sequence(probe, family, n_transmits, seed), device=device)
    with (
        write_atomically(output_path, force, suffixes=IMAGE_SUFFIXES) as temporary_path,
        show_progress("Simulating and recovering") as progress,
    ):
        phantom = make_body_phantom(seed, probe)
        truth = simulate_fullwave(phantom, probe, progress=make_stage_progress(progress, 0, 2))
        frame = add_noise(plan.encode(truth).cpu(), _SNR_DB, seed)
        recovery = plan(frame, progress=make_stage_progress(progress, 1, 2))
        nominal_beamformer = Beamformer(probe, device=device)
        grid = nominal_beamformer.grid
        calibrated_beamformer = Beamformer(
            probe, grid, calibration=recovery.calibration, device=device
        )
        images = {
            f"All {probe.n_elements} elements, uncorrected": nominal_beamformer(truth),
            f"{n_transmits} {family} transmits, corrected": calibrated_beamformer(recovery.mean),
        }
        panels = {title: metrics.bmode_db(image) for title, image in images.items()}
        save_panels(temporary_path, grid, panels, metrics.DYNAMIC_RANGE_DB)
    rows = [
        {"image": title, "gcnr": metrics.compute_cyst_gcnr(image, grid, phantom.cysts_m)}
        for title, image in images.items()
    ]
    show_table("The cysts", rows, {"image": "image", "gCNR": "gcnr"})
    correlation = metrics.correlation(recovery.mean, truth)
    print(f"The recovered data correlate {correlation:.3f} with the truth")
