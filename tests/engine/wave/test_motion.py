"""Tissue motion between the transmits of a frame, on small probes. `bench` has the targets."""

from dataclasses import replace
from functools import cache

import h5py
import numpy as np
import pytest
import torch

from dbrefocus import Calibration, ImageGrid, InputError, Plan, Scanner
from dbrefocus.engine.operators.motion import MovingFrameOperator, VelocityBasis
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation.motion import compute_compression_velocity_m_s, simulate_moving_scene
from dbrefocus.simulation.noise import add_noise
from tests.engine.wave.test_calibration import PROBE, SCENE, simulate_unaberrated_case
from tests.engine.wave.test_method import assert_adjoint, build_encoding_and_tables
from tests.files import write_zea
from tests.support import DEVICE, compute_error_db, make_gaussian_noise, make_probe


@cache
def simulate_moving_case(family, transmit_count, velocity_sign=1):
    """Return an acquisition, and its noisy frame of tissue under compression."""
    acquisition = with_sequence(PROBE, family, transmit_count)
    acquisition = replace(acquisition, time_to_next_transmit_s=2e-4)
    x_m, _, z_m = SCENE.positions_m.T
    velocity_m_s = velocity_sign * compute_compression_velocity_m_s(x_m, z_m, seed=1)
    return acquisition, add_noise(simulate_moving_scene(SCENE, velocity_m_s, acquisition), 20)


def compute_velocity_error_m_s(velocity_m_s, grid):
    """Return the rms error of `velocity_m_s` on `grid`, within the insonified sector."""
    z_m, x_m = torch.meshgrid(grid.z_m, grid.x_m, indexing="ij")
    sector_mask = (x_m.abs() < 0.6 * z_m) & (z_m > 6e-3) & (torch.hypot(x_m, z_m) < 0.022)
    expected_m_s = compute_compression_velocity_m_s(x_m.numpy(), z_m.numpy(), seed=1)
    errors_m_s = torch.as_tensor(velocity_m_s).cpu() - torch.from_numpy(expected_m_s)
    return float(errors_m_s[sector_mask].square().mean().sqrt())


@pytest.mark.parametrize("kind", ["iq", "rf", "bandpass"])
def test_moving_operator_delays_static_echo_for_each_transmit(kind):
    acquisition = with_sequence(make_probe(8, kind), "random", 4)
    acquisition = replace(acquisition, time_to_next_transmit_s=[1, 1, 2, 0])
    encoding, tables = build_encoding_and_tables(acquisition)
    fourier = encoding.fourier
    shape = tables.field_of_view.shape
    calibration = Calibration.from_acquisition(acquisition)
    static_operator = tables.build_frame_operator(encoding, calibration)
    basis = VelocityBasis(encoding, tables.band, 1.2e-7)
    images = make_gaussian_noise(1, *shape).to(DEVICE)

    uniform_velocity = torch.full(shape, 0.6, device=DEVICE)
    actual = MovingFrameOperator(static_operator, basis, uniform_velocity).forward(images)
    shifts_s = 0.6 * 1.2e-7 * torch.tensor([-1, -0.5, 0, 1])
    phasors = torch.exp(-2j * torch.pi * fourier.frequencies_hz[:, None] * shifts_s)[..., None]
    spectrum = fourier.compute_spectrum(static_operator.forward(images))
    shifted_spectrum = spectrum * phasors.to(DEVICE, torch.cfloat)
    expected = fourier.compute_signal(shifted_spectrum, acquisition.n_samples)
    assert compute_error_db(actual, expected) < -20

    random_velocity = make_gaussian_noise(*shape).real.to(DEVICE)
    operator = MovingFrameOperator(static_operator, basis, random_velocity)
    assert_adjoint(operator, shape, fourier.bins_per_frequency)


@pytest.mark.parametrize(("family", "transmit_count"), [("random", 10), ("diverging", 6)])
def test_moving_tissue_is_recovered_at_mid_sequence_with_velocity(family, transmit_count):
    acquisition, frame = simulate_moving_case(family, transmit_count)
    _, truth = simulate_unaberrated_case()
    plan = Plan(acquisition, device=DEVICE)
    result = plan(frame)
    uncalibrated = Plan(acquisition, device=DEVICE, calibrate=False)(frame)
    assert correlation(result.mean, truth) > 0.97
    assert correlation(uncalibrated.mean, truth) < 0.9
    assert compute_velocity_error_m_s(result.velocity_m_s, plan.velocity_grid) < 0.015
    assert not uncalibrated.velocity_m_s.any()


def test_scanner_estimates_velocity_for_each_frame():
    acquisition, frame = simulate_moving_case("diverging", 6)
    _, reversed_frame = simulate_moving_case("diverging", 6, velocity_sign=-1)
    with Scanner(Plan(acquisition, device=DEVICE), samples=0, image=False) as scanner:
        scanner.process(frame)
        output = scanner.process(reversed_frame)
    assert not output.is_stale
    assert compute_velocity_error_m_s(-output.velocity_m_s, scanner.plan.velocity_grid) < 0.015


def test_recover_reads_selected_transmit_times_and_writes_velocity(run_cli, tmp_path):
    acquisition, frame = simulate_moving_case("random", 10)
    input_path = tmp_path / "in.hdf5"
    output_path = tmp_path / "out.hdf5"
    intervals_s = np.full((1, 10), 2e-4)
    write_zea(input_path, acquisition, [frame], time_to_next_transmit=intervals_s)
    with open_recording(input_path, [9, 0, 3]) as recording:
        assert recording.acquisition.transmit_times_s == pytest.approx([9e-4, -9e-4, -3e-4])

    options = "--transmits", "0,1,2,5,9", "--samples", 0
    assert run_cli("recover", input_path, "-o", output_path, *options) == 0
    with h5py.File(output_path) as file:
        group = file["custom/dbrefocus"]
        grid = ImageGrid(group["velocity_x_m"][()], group["velocity_z_m"][()])
        assert compute_velocity_error_m_s(group["velocity_m_s"][0], grid) < 0.02

    write_zea(input_path, acquisition, [frame], time_to_next_transmit=0 * intervals_s)
    with open_recording(input_path) as recording:
        assert recording.acquisition.transmit_times_s is None
    with pytest.raises(InputError, match="microseconds"):
        replace(acquisition, time_to_next_transmit_s=200)
