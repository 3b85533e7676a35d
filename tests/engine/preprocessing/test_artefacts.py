"""DC offsets, narrowband interference, clipping and zero traces, through each interface."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from dbrefocus import InputError, Plan, Scanner
from dbrefocus.engine.preprocessing import artefacts
from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.engine.tensors.arrays import as_real
from dbrefocus.imaging.metrics import correlation
from dbrefocus.io.formats import open_recording
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate
from tests.files import read_frame, write_zea
from tests.support import (
    DEVICE,
    compute_error_db,
    make_gaussian_noise,
    make_probe,
    make_small_wire_scene,
)

SCENE = scenes.heart(209, depth_m=0.022, n_scatterers=2000)


@cache
def simulate_case(kind):
    """Return an acquisition, its noisy frame, and the true multistatic data."""
    array = make_probe(24, kind, n_samples={"rf": 480, "iq": 125}[kind])
    acquisition = with_sequence(array, "random", 8)
    return acquisition, add_noise(simulate(SCENE, acquisition), 30), simulate(SCENE, array)


def make_interference(frame, cycles_per_sample, seed=0):
    """Return a sinusoid shaped like `frame`, with a random amplitude and phase in each trace."""
    n_transmits, n_samples, n_receivers = frame.shape
    carrier = torch.exp(2j * torch.pi * cycles_per_sample * torch.arange(n_samples))[:, None]
    amplitudes = 3 * frame.std() * make_gaussian_noise(n_transmits, 1, n_receivers, seed=seed)
    interference = amplitudes * carrier
    return interference if frame.is_complex() else interference.real


def add_two_interferers_and_offsets(frame):
    channel_offsets = make_interference(frame, 0, seed=2)[0]
    frame_with_interference = (
        frame + make_interference(frame, 0.48) + make_interference(frame, 0.39, seed=1)
    )
    return frame_with_interference + channel_offsets


def from_real_components(components, is_complex):
    """Invert `as_real`."""
    return torch.view_as_complex(components) if is_complex else components[..., 0]


def clip_frame(frame, clipped_fraction):
    components = as_real(frame)
    saturation_level = components.abs().quantile(1 - clipped_fraction)
    components = components.clamp(-saturation_level, saturation_level)
    return from_real_components(components, frame.is_complex())


def zero_alternate_subapertures(frame):
    """Zero alternate blocks of 12 receivers, swapping the blocks on every transmit."""
    receive_mask = (torch.arange(len(frame))[:, None] + torch.arange(frame.shape[2]) // 12) % 2
    return frame * receive_mask[:, None]


def convert_to_offset_binary(frame):
    counts = as_real(frame) * (1000 / frame.abs().max()) + 2048
    return counts.round().to(torch.uint16).squeeze(3)


CORRUPTIONS = {
    "interferer": lambda frame: frame + make_interference(frame, 0.453),
    "two interferers and offsets": add_two_interferers_and_offsets,
    "zero traces": zero_alternate_subapertures,
    "clipped": lambda frame: clip_frame(frame, 0.1),
    "unsigned": convert_to_offset_binary,
}


@pytest.mark.parametrize("interface", ["plan", "scanner"])
@pytest.mark.parametrize("kind", ["rf", "iq"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_corrupted_frame_is_recovered_without_spurious_calibration(corruption, kind, interface):
    acquisition, frame, truth = simulate_case(kind)
    plan = Plan(acquisition, device=DEVICE)
    corrupted_frame = CORRUPTIONS[corruption](frame)
    if interface == "scanner":
        with Scanner(plan, samples=0, image=False) as scanner:
            scanner.process(frame)  # on a GPU, the second frame replays a graph
            result = scanner.process(corrupted_frame)
    else:
        result = plan(corrupted_frame)
    assert correlation(result.mean, truth) > 0.98
    assert result.calibration.medium == (1540, 0)
    assert not result.calibration.faulty_elements


@pytest.mark.parametrize("kind", ["rf", "iq"])
def test_artefact_free_frames_are_unchanged(kind):
    acquisition, frame, _ = simulate_case(kind)
    clean_frames = [frame, simulate(make_small_wire_scene(), acquisition), 0 * frame]
    for peak_count in (2, 40):
        counts = (as_real(frame) * peak_count / frame.abs().max()).round()
        clean_frames.append(from_real_components(counts, acquisition.is_iq))
    for clean_frame in clean_frames:
        assert torch.equal(artefacts.remove_narrowband_interference(clean_frame), clean_frame)
        assert artefacts.detect_clipping(clean_frame).abs().mean() < 2e-3


def test_variance_matches_error_with_quarter_of_samples_clipped():
    acquisition, frame, truth = simulate_case("rf")
    result = Plan(acquisition, device=DEVICE)(clip_frame(frame, 0.28), samples=2)
    assert compute_error_db(result.mean, truth) < -14
    mean_squared_error = (result.mean.cpu() - truth).square().mean()
    assert 0.5 < result.variance.mean().cpu() / mean_squared_error < 2


def test_clipped_full_rank_frame_is_not_inverted_linearly():
    base_acquisition, _, truth = simulate_case("rf")
    acquisition = with_sequence(base_acquisition.to_multistatic(), "hadamard", 24)
    frame = clip_frame(simulate(SCENE, acquisition), 0.05)
    wave_mean = Plan(acquisition, "wave", device=DEVICE)(frame).mean
    tsvd_mean = Plan(acquisition, "tsvd", device=DEVICE)(frame).mean
    assert compute_error_db(wave_mean, truth) < compute_error_db(tsvd_mean, truth) - 8


def test_clipping_and_offsets_are_detected_under_time_gain(run_cli, tmp_path, capsys):
    acquisition, frame, truth = simulate_case("rf")
    time_gain = torch.logspace(0, 0.7, 480)[:, None]
    time_gain[:3] = 0
    stored_frame = clip_frame(frame * time_gain + make_interference(frame, 0) / 3, 0.1)
    input_path = tmp_path / "in.hdf5"
    output_path = tmp_path / "out.hdf5"
    write_zea(input_path, acquisition, [stored_frame], tgc_gain_curve=time_gain[:, 0])
    assert run_cli("inspect", input_path) == 0
    report = {line[:20].strip(): line[20:] for line in capsys.readouterr().out.splitlines()}
    assert float(report["clipped"].partition("%")[0]) == pytest.approx(10, abs=1)
    assert run_cli("recover", input_path, "-o", output_path, "--samples", 0) == 0
    assert correlation(read_frame(output_path), truth * time_gain) > 0.985


def test_nominal_harmonic_is_recovered_despite_stronger_fundamental():
    array = make_probe(24, "rf", n_samples=480, demodulation_frequency_hz=5e6)
    acquisition = with_sequence(array, "random", 8)
    harmonic = simulate(SCENE, acquisition, center_frequency_hz=5e6, pulse_cycles=10)
    fundamental = simulate(SCENE, acquisition, center_frequency_hz=2.5e6, pulse_cycles=5)
    frame = harmonic + 5 * fundamental * harmonic.norm() / fundamental.norm()
    mean = Plan(acquisition, device=DEVICE)(add_noise(frame, 40)).mean.cpu()
    truth = simulate(SCENE, array, center_frequency_hz=5e6, pulse_cycles=10)
    band_mask = torch.fft.rfftfreq(480, 1 / 16e6).sub(5e6).abs() < 0.6e6
    actual = torch.fft.rfft(mean, dim=1)[:, band_mask]
    expected = torch.fft.rfft(truth, dim=1)[:, band_mask]
    assert correlation(actual, expected) > 0.99


def test_recording_masks_only_traces_that_are_zero_in_every_frame(tmp_path):
    acquisition, frame, _ = simulate_case("iq")
    masked_frame = zero_alternate_subapertures(frame)

    def read_receive_mask(frames):
        with open_recording(write_zea(tmp_path / "in.hdf5", acquisition, frames)) as recording:
            return recording.acquisition.listening

    assert read_receive_mask([masked_frame] * 3).mean() == 0.5
    assert read_receive_mask([masked_frame, frame, frame]) is None


def test_flow_rejects_zero_traces():
    array = replace(phased_array(80, 24), start_times_s=np.full(80, 20e-6))
    acquisition = with_sequence(array, "random", 2)
    frame = zero_alternate_subapertures(simulate(SCENE, acquisition))
    with pytest.raises(InputError, match="every element to receive"):
        Plan(acquisition, "flow", device=DEVICE)(frame, samples=1)


def test_harmonic_image_excludes_fundamental(tmp_path, draw_image):
    array = make_probe(12, "rf", demodulation_frequency_hz=5e6)
    scene = make_small_wire_scene()
    harmonic = simulate(scene, array, center_frequency_hz=5e6, pulse_cycles=10)
    fundamental = simulate(scene, array, center_frequency_hz=2.5e6, pulse_cycles=6)

    def render_image_db(frame):
        return draw_image(write_zea(tmp_path / "in.hdf5", array, [frame], center_frequency=2.5e6))[
            2
        ]

    actual = render_image_db(harmonic + 3 * fundamental)
    expected = render_image_db(harmonic)
    assert (actual - expected)[expected > -20].abs().mean() < 0.5
