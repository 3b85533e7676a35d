"""Common probes, and the six transmit families of Penninga and van Sloun."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dbrefocus.engine.acquisition.description import Acquisition
from dbrefocus.errors import InputError

TRANSMIT_FAMILIES = ("focused", "wide", "plane", "diverging", "hadamard", "random")
#: A negative distance is a virtual source behind the array.
_FOCAL_DISTANCES_M = {"focused": 0.060, "wide": 0.150, "diverging": -0.030}


def phased_array(n_elements: int = 80, n_samples: int = 512) -> Acquisition:
    """Return a multistatic IQ acquisition; the defaults are the paper's Philips S5-1."""
    positions_m = np.zeros((n_elements, 3))
    positions_m[:, 0] = (np.arange(n_elements) - (n_elements - 1) / 2) * 0.25e-3
    return Acquisition(
        element_positions_m=positions_m,
        delays_s=np.zeros((n_elements, n_elements)),
        apodization=np.eye(n_elements),
        start_times_s=np.zeros(n_elements),
        n_samples=n_samples,
        sampling_frequency_hz=12.5e6 / 3,
        demodulation_frequency_hz=4e6,
        is_iq=True,
    )


def make_linear_array(n_elements: int = 128, n_samples: int = 384) -> Acquisition:
    """Return a common research probe: 0.3 mm pitch at 6.25 MHz, 47 mm deep by default."""
    probe = phased_array(n_elements, n_samples)
    return replace(
        probe,
        element_positions_m=probe.element_positions_m * 1.2,
        sampling_frequency_hz=6.25e6,
        demodulation_frequency_hz=6.25e6,
    )


def make_convex_array(n_elements: int = 128, n_samples: int = 512) -> Acquisition:
    """Return a convex probe: 0.5 mm pitch, 50 mm radius, 3.5 MHz, 113 mm deep by default."""
    angles = (np.arange(n_elements) - (n_elements - 1) / 2) * 0.5 / 50
    unit_arc = np.stack([np.sin(angles), 0 * angles, np.cos(angles) - 1], axis=1)
    return replace(
        phased_array(n_elements, n_samples),
        element_positions_m=0.05 * unit_arc,
        sampling_frequency_hz=3.5e6,
        demodulation_frequency_hz=3.5e6,
    )


def with_sequence(probe: Acquisition, family: str, n_transmits: int, seed: int = 0) -> Acquisition:
    """Return `probe` with a transmit sequence from one of `TRANSMIT_FAMILIES`.

    A family has one transmit per element, of which `n_transmits` evenly spaced ones are selected.
    Beams are steered over ±45°. `seed` seeds the codes of the "random" family.
    """
    n_elements = probe.n_elements
    if family not in TRANSMIT_FAMILIES:
        raise InputError(
            f"unknown transmit family '{family}': use one of {', '.join(TRANSMIT_FAMILIES)}"
        )
    if not 1 <= n_transmits <= n_elements:
        raise InputError(
            f"a family has 1 to {n_elements} transmits on this probe, not n_transmits={n_transmits}"
        )
    delays_s = np.zeros((n_elements, n_elements))
    apodization = np.ones((n_elements, n_elements))
    if family == "hadamard":
        apodization = build_hadamard_matrix(n_elements)
    elif family == "random":
        apodization = np.random.default_rng(seed).choice(
            np.array([-1.0, 1.0]), size=(n_elements, n_elements)
        )
    else:
        delays_s = _compute_steered_delays_s(probe, family)
    start_times_s = np.full(n_elements, probe.start_times_s.min())
    full_sequence = replace(
        probe,
        delays_s=delays_s,
        apodization=apodization,
        start_times_s=start_times_s,
        time_to_next_transmit_s=None,
    )
    return full_sequence.select(interleaved(n_transmits, n_elements))


def _compute_steered_delays_s(probe: Acquisition, family: str) -> NDArray[np.float64]:
    """Return the delays (transmit, element) of one beam per element, each starting at zero."""
    angles = np.linspace(-np.pi / 4, np.pi / 4, probe.n_elements)
    directions = np.stack([np.sin(angles), np.zeros(probe.n_elements), np.cos(angles)], axis=1)
    if family == "plane":
        path_m = directions @ probe.element_positions_m.T
    else:
        to_focus_m = _FOCAL_DISTANCES_M[family] * directions[:, None] - probe.element_positions_m
        path_m = -np.sign(_FOCAL_DISTANCES_M[family]) * np.linalg.norm(to_focus_m, axis=2)
    return (path_m - path_m.min(axis=1, keepdims=True)) / probe.sound_speed_m_s


def interleaved(count: int, total: int) -> list[int]:
    """Return `count` evenly spaced indices in `total`: the centres of equal intervals."""
    return [(2 * index + 1) * total // (2 * count) for index in range(count)]


def has_hadamard_matrix(order: int) -> bool:
    """Return whether `build_hadamard_matrix` supports `order`."""
    try:
        return len(build_hadamard_matrix(order)) == order
    except InputError:
        return False


def build_hadamard_matrix(order: int) -> NDArray[np.float64]:
    """Return a Hadamard matrix of ±1, or raise `InputError` if `order` is not supported.

    Powers of two use Sylvester's construction. Other orders use Paley's first, doubled as needed.
    """
    if order == 1:
        return np.ones((1, 1))
    prime = order - 1
    is_power_of_two = order.bit_count() == 1
    is_prime = all(prime % divisor for divisor in range(2, math.isqrt(prime) + 1))
    if is_prime and order % 4 == 0 and not is_power_of_two:
        index = np.arange(prime)
        quadratic_character = np.where(np.isin(index, index**2 % prime), 1.0, -1.0)
        matrix = np.ones((order, order))
        matrix[1:, 1:] = -quadratic_character[(index[:, None] - index) % prime]
        return matrix
    if order % 8 and not is_power_of_two:
        raise InputError(
            f"no Hadamard matrix is built for this element count (order {order}): "
            "use 'random' codes"
        )
    return np.kron(np.array([[1.0, 1.0], [1.0, -1.0]]), build_hadamard_matrix(order // 2))
