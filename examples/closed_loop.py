"""Choose each frame's focused beams from the previous frames, on a simulated heart."""

import argparse

from dbrefocus import Acquisition, Plan, Scanner, TransmitChooser
from dbrefocus.engine.sequences import interleaved, phased_array, with_sequence
from dbrefocus.imaging.metrics import nmse_db
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate


def closed_loop(
    probe: Acquisition, count: int, n_frames: int, device: str
) -> list[tuple[list[int], float]]:
    """Return the beam indices and the NMSE in dB of each frame, with `count` beams per frame."""
    candidates = with_sequence(probe, "focused", probe.n_elements)
    scene = scenes.heart(1, *scenes.extent(probe))
    truth = simulate(scene, probe)
    candidate_echoes = simulate(scene, candidates)  # replaces the hardware
    uniform_beams = interleaved(count, probe.n_elements)
    uniform_echoes = candidate_echoes[uniform_beams]  # sets the noise level of every frame
    active_beams = uniform_beams
    requested_beams = uniform_beams
    choose_beams = TransmitChooser(candidates)
    history = []
    # With `max_delay_s` at the longest delay, all selections use one set of tables.
    plan = Plan(
        candidates.select(active_beams), device=device, max_delay_s=candidates.delays_s.max()
    )
    with Scanner(plan, samples=0, image=False) as scanner:
        for frame_index in range(n_frames):
            noise = add_noise(uniform_echoes, seed=frame_index) - uniform_echoes
            output = scanner.process(candidate_echoes[active_beams] + noise)
            error_db = nmse_db(output.mean, truth)
            history.append((active_beams, error_db))
            print(f"frame {output.index}: beams {active_beams}, NMSE {error_db:.2f} dB")
            if requested_beams == active_beams:
                requested_beams = choose_beams(output, count)
            # The active beams stay in use until the requested sequence is prepared.
            if scanner.prepare(candidates.select(requested_beams)):
                active_beams = requested_beams
                scanner.set_sequence(candidates.select(active_beams))
    return history


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=4, help="beams per frame")
    parser.add_argument("--frames", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    closed_loop(phased_array(), arguments.count, arguments.frames, arguments.device)
