"""The consistency check names the cause if data contradict their acquisition, and passes others."""

from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch

from dbrefocus import InputError, Plan, Scanner
from dbrefocus.engine.preprocessing.consistency.causes import check_consistency
from dbrefocus.engine.sequences import with_sequence
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import ElementErrors, make_phase_screen, simulate
from tests.files import write_zea
from tests.support import make_probe

SCENE = scenes.heart(210, depth_m=0.034, n_scatterers=1500)
ELEMENT_X_M = make_probe().element_positions_m[:, 0]
LINE_DELAYS_S = -np.hypot(ELEMENT_X_M[:, None] - ELEMENT_X_M, 0.012) / 1540
LINE_SEQUENCE = replace(
    make_probe(), delays_s=LINE_DELAYS_S - LINE_DELAYS_S.min(), apodization=np.ones((32, 32))
)
BEAM_APERTURES = np.abs(np.arange(7, 26, 2)[:, None] - np.arange(32)) <= 6
ONE_SIDED_DELAYS_S = np.linspace(0, 0.07, 5)[:, None] * (ELEMENT_X_M - ELEMENT_X_M[0]) / 1540
SEQUENCES = {
    "codes": with_sequence(make_probe(), "random", 8),
    "rf codes": with_sequence(make_probe(32, "rf"), "random", 8),
    "planes": replace(
        with_sequence(make_probe(), "plane", 7), start_times_s=np.linspace(1, 3.3, 7) * 1e-6
    ),
    "rf diverging": with_sequence(make_probe(32, "rf"), "diverging", 4),
    "lines": LINE_SEQUENCE,
    "one plane": with_sequence(make_probe(), "plane", 1),
    "beams": replace(LINE_SEQUENCE.select(range(7, 26, 2)), apodization=BEAM_APERTURES),
    "one-sided": replace(with_sequence(make_probe(), "plane", 5), delays_s=ONE_SIDED_DELAYS_S),
}
UNFOCUSED_SEQUENCE_NAMES = "codes", "rf codes", "planes", "rf diverging"


@cache
def simulate_noiseless_frame(sequence_name):
    return simulate(SCENE, SEQUENCES[sequence_name])


# Each corruption takes an acquisition and its frame, and returns a pair that disagree.


def scale_sampling_frequency(acquisition, frame, factor):
    rate_hz = factor * acquisition.sampling_frequency_hz
    return replace(acquisition, sampling_frequency_hz=rate_hz), frame


def reference_phase_to_transmit(acquisition, frame):
    phasors = torch.from_numpy(np.exp(-2j * np.pi * 4e6 * acquisition.start_times_s))
    return acquisition, frame * phasors.cfloat()[:, None, None]


def simulate_walking_aperture(acquisition, _):
    apodization = np.abs(np.arange(32)[:, None] - np.arange(32)) <= 6
    frame = simulate(SCENE, replace(acquisition, apodization=apodization))
    return acquisition, add_noise(frame, 20)


def shuffle_receivers(acquisition, frame):
    return acquisition, frame[..., np.random.default_rng(3).permutation(32)]


def reverse_receivers(acquisition, frame):
    return acquisition, frame.flip(2)


def swap_receiver_halves(acquisition, frame):
    return acquisition, frame.roll(16, 2)


def negate_quadrature(acquisition, frame):
    return acquisition, frame.conj()


def start_at_centre(acquisition, _):
    start_times_s = acquisition.start_times_s + acquisition.delays_s[:, 15:17].mean(axis=1)
    frame = simulate(SCENE, replace(acquisition, start_times_s=start_times_s))
    return acquisition, add_noise(frame, 20)


def interleave_iq(acquisition, frame):
    rate_hz = 2 * acquisition.sampling_frequency_hz
    rf_acquisition = replace(acquisition, is_iq=False, n_samples=400, sampling_frequency_hz=rate_hz)
    return rf_acquisition, torch.view_as_real(frame).transpose(2, 3).flatten(1, 2)


def alternate_voltage(acquisition, frame):
    return acquisition, frame * (1 - 0.5 * (torch.arange(len(frame)) % 2))[:, None, None]


def shift_aperture(acquisition, frame, shift):
    delays_s = np.roll(acquisition.delays_s, shift, axis=1)
    apodization = np.roll(acquisition.apodization, shift, axis=1)
    return replace(acquisition, delays_s=delays_s, apodization=apodization), frame


#: A corruption, the pattern of its error message, and the sequences to apply it to.
CORRUPTIONS = [
    (shuffle_receivers, "not in the order", (*UNFOCUSED_SEQUENCE_NAMES, "lines")),
    (reverse_receivers, "not in the order", UNFOCUSED_SEQUENCE_NAMES),
    (swap_receiver_halves, "not in the order", UNFOCUSED_SEQUENCE_NAMES),
    (partial(scale_sampling_frequency, factor=2), "frequency is twice", UNFOCUSED_SEQUENCE_NAMES),
    (partial(scale_sampling_frequency, factor=0.5), "frequency is half", UNFOCUSED_SEQUENCE_NAMES),
    (negate_quadrature, "Q is negated", ("codes", "planes", "lines")),
    (reference_phase_to_transmit, "phase counts from firing", ("planes",)),
    (simulate_walking_aperture, "walking aperture of about 1[234] ", ("lines",)),
    (start_at_centre, "crosses the array's centre", ("planes", "rf diverging", "one-sided")),
    (interleave_iq, "interleaved I and Q", ("codes", "planes", "one plane")),
    (
        alternate_voltage,
        r"differ in strength.* 0\.(4[5-9]|5[0-2]) of",
        (*UNFOCUSED_SEQUENCE_NAMES, "beams"),
    ),
    (partial(shift_aperture, shift=1), "1 element lower", ("beams", "codes")),
    (partial(shift_aperture, shift=-1), "1 element higher", ("beams",)),
]


def add_ring_down(acquisition, frame):
    """Add ring-down 40 dB above the echoes, from sample 0, with a random amplitude per channel."""
    periods = torch.arange(acquisition.n_samples) * (4e6 / acquisition.sampling_frequency_hz)
    decay = torch.exp(-periods / 1.5) * (1 if acquisition.is_iq else (2 * np.pi * periods).cos())
    amplitudes = torch.rand(32, generator=torch.Generator().manual_seed(0))
    return frame + 100 * frame.abs().max() * decay[:, None] * amplitudes


def add_axial_motion(acquisition, frame, delay_step_s):
    """Delay each transmit's echoes by `delay_step_s` more than those of the previous one."""
    frequencies_hz = torch.fft.fftfreq(acquisition.n_samples, 1 / acquisition.sampling_frequency_hz)
    frequencies_hz = frequencies_hz + 4e6 * acquisition.is_iq
    delays_s = delay_step_s * torch.arange(acquisition.n_transmits)[:, None, None]
    phasors = torch.exp(-2j * torch.pi * frequencies_hz[:, None] * delays_s)
    delayed_frame = torch.fft.ifft(torch.fft.fft(frame, dim=1) * phasors, dim=1)
    return delayed_frame if acquisition.is_iq else delayed_frame.real


@pytest.mark.parametrize(
    ("sequence_name", "corrupt", "message"),
    [(name, corrupt, message) for corrupt, message, names in CORRUPTIONS for name in names],
)
def test_inconsistency_error_names_cause(sequence_name, corrupt, message):
    frame = add_noise(simulate_noiseless_frame(sequence_name), 20)
    acquisition, frame = corrupt(SEQUENCES[sequence_name], frame)
    with pytest.raises(InputError, match=message):
        check_consistency(acquisition, frame.resolve_conj())


@pytest.mark.parametrize("sequence_name", SEQUENCES)
def test_noisy_aberrated_and_moving_data_pass(sequence_name):
    acquisition = SEQUENCES[sequence_name]
    noiseless_frame = simulate_noiseless_frame(sequence_name)
    frames = [add_noise(noiseless_frame, snr_db) for snr_db in (60, 0, -10, -40)]
    frames.append(simulate(SCENE, acquisition, flaws=make_phase_screen(32, 80e-9, 1)))
    frames.append(simulate(SCENE, replace(acquisition, sound_speed_m_s=1400)))
    for delay_step_s in (1e-8, 4e-8, 12e-8):
        frames.append(add_axial_motion(acquisition, noiseless_frame, delay_step_s))
    for frame in frames:
        assert check_consistency(acquisition, frame) is None


@pytest.mark.parametrize("sequence_name", ["planes", "rf diverging", "beams", "codes"])
def test_ring_down_time_gain_and_weak_elements_pass(sequence_name):
    acquisition = SEQUENCES[sequence_name]
    noiseless_frame = simulate_noiseless_frame(sequence_name)
    weak_transmitters = ElementErrors(transmit_gains=np.where(np.arange(32) > 19, 0.1, 1))
    for frame in (
        add_ring_down(acquisition, noiseless_frame),
        noiseless_frame * torch.logspace(0, 3, acquisition.n_samples)[:, None],
        noiseless_frame * (torch.arange(32) > 9),
        noiseless_frame * torch.logspace(-0.5, 0, 32),
        simulate(SCENE, acquisition, flaws=weak_transmitters),
    ):
        assert check_consistency(acquisition, frame) is None


@pytest.mark.parametrize("transmit_count", [8, 32])
def test_every_interface_rejects_shuffled_receivers(run_cli, tmp_path, transmit_count):
    acquisition = with_sequence(make_probe(), "random", transmit_count)
    acquisition, frame = shuffle_receivers(acquisition, simulate(SCENE, acquisition))
    with pytest.raises(InputError, match="not in the order"):
        Plan(acquisition)(frame)
    assert "not in the order" in Scanner(Plan(acquisition)).process(frame).error
    input_path = write_zea(tmp_path / "in.hdf5", acquisition, [0 * frame, frame])
    assert "not in the order" in run_cli("recover", input_path, "-o", tmp_path / "out.hdf5")
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize("family", ["random", "plane", "diverging", "focused"])
def test_sparse_moving_targets_pass(family):
    """The phases of one or two moving targets can match a cause by coincidence."""
    for seed in range(25):
        rng = np.random.default_rng(seed)
        acquisition = with_sequence(make_probe(16), family, 2, seed)
        target_count = 1 + seed % 2
        start_m = rng.uniform([-0.006, 0, 0.006], [0.006, 0, 0.028], (target_count, 3))
        end_m = start_m + np.array([0, 0, rng.uniform(-1.5e-4, 1.5e-4)])
        transmits = [
            simulate(scenes.Scene(positions_m, np.ones(target_count)), acquisition.select([index]))
            for index, positions_m in enumerate((start_m, end_m))
        ]
        assert check_consistency(acquisition, torch.cat(transmits)) is None
