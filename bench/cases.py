"""Held-out benchmark frames at the paper's size.

Nothing was trained on these scenes and seeds, and only the stopping rule was tuned with them.
Ground truth and measurement are simulated separately, without any operator that the engine inverts.
"""

from dataclasses import replace
from functools import cache

from dbrefocus.engine.sequences import phased_array, with_sequence
from dbrefocus.simulation import scenes
from dbrefocus.simulation.noise import add_noise
from dbrefocus.simulation.simulator import simulate

SCENE_NAMES = "heart_111", "heart_112", "heart_113", "cysts_114"


@cache
def _simulate_scene(name):
    scene_type, seed = name.split("_")
    scene = getattr(scenes, scene_type)(int(seed))
    return scene, simulate(scene, phased_array()), int(seed)


def simulate_benchmark_case(
    scene_name, family, n_transmits, snr_db=10, element_errors=None, sound_speed_m_s=1540
):
    """Return the nominal acquisition, its noisy frame and the multistatic ground truth.

    The simulation uses `element_errors` and `sound_speed_m_s`; the returned acquisition does not.
    """
    scene, truth, seed = _simulate_scene(scene_name)
    acquisition = with_sequence(phased_array(), family, n_transmits, seed)
    true_acquisition = replace(acquisition, sound_speed_m_s=sound_speed_m_s)
    if element_errors or sound_speed_m_s != acquisition.sound_speed_m_s:
        truth = simulate(scene, true_acquisition.to_multistatic(), flaws=element_errors)
    clean_frame = simulate(scene, true_acquisition, flaws=element_errors)
    return acquisition, add_noise(clean_frame, snr_db, seed), truth
