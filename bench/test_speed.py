"""Speed targets at the paper's size, each against a reference timed in the same run.

Times exclude planning, compilation and file I/O. The paper's scanner takes 30 ms a frame.
"""

import statistics
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from dbrefocus import FlowOptions, Plan
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.imaging.beamformer import Beamformer, ImageGrid
from dbrefocus.imaging.metrics import correlation
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.scenes import heart
from dbrefocus.simulation.simulator import simulate

SCENE = heart(101)


@pytest.fixture(scope="module")
def truth():
    return simulate(SCENE, phased_array())


def time_alternately(benchmark, operation, reference, rounds):
    """Return the results of `operation` and `reference`, and then their median times in seconds.

    The calls alternate, so that machine load affects both equally.
    """
    actual = operation()
    expected = reference()
    reference_times_s = []

    def time_reference():
        start_s = time.perf_counter()
        reference()
        reference_times_s.append(time.perf_counter() - start_s)

    benchmark.pedantic(operation, setup=time_reference, rounds=rounds)
    return actual, expected, benchmark.stats["median"], statistics.median(reference_times_s)


def build_zea_inputs(acquisition, frame):
    values = {
        "data": torch.view_as_real(frame),
        "t0_delays": acquisition.delays_s,
        "tx_apodizations": acquisition.apodization,
        "initial_times": acquisition.start_times_s,
        "probe_geometry": acquisition.element_positions_m,
        "sampling_frequency": acquisition.sampling_frequency_hz,
        "demodulation_frequency": acquisition.demodulation_frequency_hz,
    }
    return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in values.items()}


@pytest.mark.parametrize("gamma", [None, 0.01], ids=["chosen_gamma", "given_gamma"])
@pytest.mark.parametrize("family", ["focused", "hadamard"])
def test_tikhonov_is_faster_than_zea(benchmark, report, truth, family, gamma):
    zea = pytest.importorskip("zea")
    acquisition = with_sequence(phased_array(), family, 80)
    plan = Plan(acquisition, "tikhonov", gamma=gamma)
    # zea does not pad, so its result is comparable only if echoes vanish at the record's ends.
    frame = add_noise(plan.encoding.forward(truth * torch.hann_window(512)[:, None]), ramp_db=0)
    refocus = zea.ops.Refocus(
        "tikhonov", plan(frame).estimates["gamma"], with_batch_dim=False, jit_compile=False
    )
    inputs = build_zea_inputs(acquisition, frame)
    actual, expected, median_s, zea_s = time_alternately(
        benchmark, lambda: plan(frame).mean, lambda: refocus(**inputs)["data"], rounds=9
    )
    report(ours_s=median_s, zea_s=zea_s, ratio=zea_s / median_s)
    middle = slice(128, 384)
    assert (
        correlation(actual[:, middle], torch.view_as_complex(expected.contiguous())[:, middle])
        > 0.99
    )
    assert zea_s / median_s >= (20 if (family, gamma) == ("focused", None) else 15)


def test_delay_and_sum_is_faster_than_zea(benchmark, report, truth):
    zea = pytest.importorskip("zea")
    probe = phased_array()
    x_m = torch.linspace(-0.02, 0.02, 96).double()
    z_m = torch.linspace(0.03, 0.08, 192).double()
    grid = ImageGrid(x_m, z_m, torch.ones(192, 96, dtype=torch.bool))
    beamformer = Beamformer(probe, grid, apodize=False, matched_filter=False)
    z, x = torch.meshgrid(z_m.float(), x_m.float(), indexing="ij")
    pixels = torch.stack([x, torch.zeros_like(x), z], dim=-1)
    inputs = build_zea_inputs(probe, truth)
    inputs |= dict.fromkeys(("polar_angles", "focus_distances", "t_peak"), torch.zeros(80))
    inputs |= {"grid": pixels, "flatgrid": pixels.flatten(0, 1), "sound_speed": 1540.0}
    inputs |= {"f_number": 0, "transmit_origins": inputs["probe_geometry"]}
    pipeline = zea.ops.Beamform("delay_and_sum", with_batch_dim=False, jit_options=None)
    actual, expected, median_s, zea_s = time_alternately(
        benchmark, lambda: beamformer(truth), lambda: pipeline(**inputs)["data"], rounds=3
    )
    report(ours_s=median_s, zea_s=zea_s, ratio=zea_s / median_s)
    assert correlation(actual, torch.view_as_complex(expected.contiguous())) > 0.995
    assert zea_s / median_s >= 10


def test_delay_and_sum_is_faster_than_pymust(benchmark, report):
    """Beamform every element pair onto 128 × 128 pixels.

    Neither setup is timed: the `Beamformer`'s tables, or PyMUST's matrix for each of 32 transmits.
    """
    pymust = pytest.importorskip("pymust")
    probe = phased_array(32, 256)
    frame = simulate(heart(101, depth_m=0.047), probe)
    grid = ImageGrid(np.linspace(-0.015, 0.015, 128), np.linspace(0.01, 0.04, 128))
    beamformer = Beamformer(probe, grid, apodize=False, matched_filter=False)
    x_m, z_m = np.meshgrid(grid.x_m.numpy(), grid.z_m.numpy())
    settings = pymust.utils.Param()
    settings.fs = probe.sampling_frequency_hz
    settings.fc = probe.demodulation_frequency_hz
    settings.pitch = np.diff(probe.element_positions_m[:2, 0])[0]
    settings.width = 0.2e-3
    settings.Nelements = 32
    settings.fnumber = 0
    settings.c = 1540
    samples = [traces.numpy().astype(complex) for traces in frame]
    matrices = [
        pymust.dasmtx(
            traces, x_m, z_m, np.where(np.arange(32) == transmit_index, 0, np.nan)[None], settings
        ).tocsr()
        for transmit_index, traces in enumerate(samples)
    ]
    columns = [traces.flatten("F") for traces in samples]
    actual, expected, median_s, pymust_s = time_alternately(
        benchmark,
        lambda: beamformer(frame),
        lambda: sum(matrix @ column for matrix, column in zip(matrices, columns, strict=True)),
        rounds=15,
    )
    report(ours_s=median_s, pymust_s=pymust_s, ratio=pymust_s / median_s)
    assert correlation(actual, torch.from_numpy(expected.reshape(128, 128).T)) > 0.99
    assert pymust_s / median_s >= 4


def test_wave_frame_meets_correlation_target(benchmark, report, device, truth, tmp_path):
    """Four transmits. The unasserted targets on two cores are 1.5 s, and 2 GB for the process."""
    acquisition = with_sequence(phased_array(), "random", 4)
    frame = add_noise(simulate(SCENE, acquisition))
    plan = Plan(acquisition, "wave", device=device)
    tikhonov_plan = Plan(acquisition, "tikhonov", device=device)
    mean, _, wave_s, tikhonov_s = time_alternately(
        benchmark, lambda: plan(frame).mean.cpu(), lambda: tikhonov_plan(frame).mean.cpu(), rounds=7
    )
    np.save(tmp_path / "frame.npy", frame)
    program = f"""
import numpy, pathlib, dbrefocus
from dbrefocus.engine.sequences import phased_array, with_sequence
plan = dbrefocus.Plan(with_sequence(phased_array(), "random", 4), device={device!r})
for _ in range(2):
    plan(numpy.load({str(tmp_path / "frame.npy")!r}))
print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
"""
    peak_gb = int(subprocess.check_output([sys.executable, "-c", program])) * 1024 / 1e9
    actual_correlation = correlation(mean, truth)
    report(
        wave_s=wave_s,
        times_tikhonov=wave_s / tikhonov_s,
        peak_gb=peak_gb,
        correlation=actual_correlation,
    )
    assert actual_correlation >= 0.97


def test_wave_is_faster_than_dps(benchmark, report, device):
    """One sample of Algorithm 1, not its default eight. Ten of its 1,000 steps are timed."""
    acquisition = with_sequence(phased_array(), "random", 4)
    frame = add_noise(simulate(SCENE, acquisition))
    plan = Plan(acquisition, device=device)
    flow = Plan(acquisition, "flow", device=device, flow=FlowOptions("dps", steps=10))
    *_, wave_s, ten_steps_s = time_alternately(
        benchmark, lambda: plan(frame).mean.cpu(), lambda: flow(frame, 1).mean.cpu(), rounds=3
    )
    dps_s = 100 * ten_steps_s
    report(wave_s=wave_s, extrapolated_dps_s=dps_s, ratio=dps_s / wave_s)
    assert dps_s / wave_s >= 100
