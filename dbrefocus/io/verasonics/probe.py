"""A Verasonics `Trans`: the probe's geometry and band, and its element-to-channel mapping."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbrefocus.errors import InputError
from dbrefocus.io.verasonics.structs import Struct

Array = NDArray[np.float64]
_DEFAULT_BAND = 0.7, 1.3  # of `Trans.frequency`, as the vendor's software assumes


class Probe:
    """The `Trans` struct in SI units. `sound_speed_m_s` converts lengths in wavelengths."""

    def __init__(self, trans: Struct, sound_speed_m_s: float) -> None:
        self._trans = trans
        frequency_mhz = trans.get_scalar("frequency")
        self.frequency_hz = 1e6 * frequency_mhz
        if not 1e4 <= self.frequency_hz <= 1e9:
            raise InputError(f"Trans.frequency is {frequency_mhz:g}, and not in MHz")
        unit_lengths_m = {"mm": 1e-3, "wavelengths": sound_speed_m_s / self.frequency_hz}
        units = trans.get_string("units", "mm")
        if units not in unit_lengths_m:
            raise InputError(f"Trans.units is '{units}', and not mm or wavelengths")
        unit_m = unit_lengths_m[units]
        self.positions_m = np.atleast_2d(trans.get_array("ElementPos"))[:, :3] * unit_m
        self.width_m = trans.get_scalar("elementWidth", 0) * unit_m or None
        #: The two-way delay.
        self.lens_delay_s = 2 * trans.get_scalar("lensCorrection", 0) * unit_m / sound_speed_m_s
        self.band_hz = self.frequency_hz * np.array(_DEFAULT_BAND)
        if trans.has_field("Bandwidth"):
            edges = trans.get_array("Bandwidth").ravel()
            if edges.size == 2:
                self.band_hz = np.sort(edges) * (1e6 if edges.max() < 1e4 else 1)  # MHz, or else Hz

    def get_channel_indices(self, transmit_or_receive: Struct) -> NDArray[np.int64]:
        """Return (element,): the buffer column for a `TX` or a `Receive`; −1 if unconnected."""
        n_elements = len(self.positions_m)
        mux = self._trans.get_struct("HVMux")
        # The `ES` tables name the connector's signals, before the adapter maps them to channels.
        # They are the channels only in a workspace that has no mapped table.
        tables = [(mux, "Aperture"), (mux, "ApertureES")]
        tables += [(self._trans, "Connector"), (self._trans, "ConnectorES")]
        tables = [(struct, key) for struct, key in tables if struct.has_field(key)]
        if not tables:
            return np.arange(n_elements)
        struct, key = tables[0]
        table = struct.get_array(key)
        aperture = 1
        if struct is mux:
            aperture = int(transmit_or_receive.get_scalar("aperture", 1))
        if table.size % n_elements or not 1 <= aperture <= table.size // n_elements:
            raise InputError(
                f"{struct.name}.{key} lacks a channel for each of {n_elements} elements"
            )
        return table.reshape(n_elements, -1)[:, aperture - 1].astype(np.int64) - 1

    def get_element_values(self, transmit_or_receive: Struct, key: str) -> Array:
        """Return field `key` of a `TX` or a `Receive` as (element,).

        With a multiplexer, the field may list only the connected elements.
        """
        return self.expand_to_elements(
            transmit_or_receive,
            transmit_or_receive.get_array(key).ravel(),
            f"{transmit_or_receive.name}.{key}",
        )

    def expand_to_elements(
        self, transmit_or_receive: Struct, values: NDArray[Any], name: str
    ) -> Array:
        """Return `values` as (element,), with zeros for the unconnected elements.

        `values` covers all elements or only the connected ones. `name` is used in error messages.
        """
        is_connected = self.get_channel_indices(transmit_or_receive) >= 0
        if len(values) == len(is_connected):
            return np.where(is_connected, values, 0.0)
        if len(values) != is_connected.sum():
            raise InputError(
                f"{name} has {len(values)} values, and the probe {len(is_connected)} elements"
            )
        element_values = np.zeros(len(is_connected))
        element_values[is_connected] = values
        return element_values
