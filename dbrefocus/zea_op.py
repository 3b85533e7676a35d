"""The engine as a zea operation that replaces `Refocus`. Importing this module registers it."""

from typing import Any

import numpy as np
import torch
from keras import ops
from zea.internal.core import DataTypes
from zea.internal.registry import ops_registry
from zea.ops import Operation

from dbrefocus.engine.plan import Plan
from dbrefocus.engine.result import Recovery
from dbrefocus.engine.runtime.torch_modes import use_default_torch_modes
from dbrefocus.engine.tensors.arrays import as_real
from dbrefocus.errors import InputError
from dbrefocus.io.array_reader import build_in_memory_source
from dbrefocus.io.recording import Recording
from dbrefocus.io.units import check_units
from dbrefocus.io.zea_writer import build_transmit_parameters

#: zea parameters that are sized for the input transmits, and so are cleared in the output.
_STALE_KEYS = (
    "flat_pfield",
    "flat_aligned_apodization",
    "flat_receive_apodization",
    "rx_aperture_indices",
    "waveforms_two_way",
)


@ops_registry("dbrefocus")
class DBRefocus(Operation):
    """Recovers multistatic raw data from raw data, and updates the scan parameters to match.

    The options are those of `Plan`. The plan is reused while the scan is unchanged, and `latest`
    holds the last frame's `Recovery`.
    """

    def __init__(
        self,
        method: str = "wave",
        device: str = "cpu",
        gamma: float | None = None,
        iterations: int | None = None,
        calibrate: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_data_type=DataTypes.RAW_DATA,
            output_data_type=DataTypes.RAW_DATA,
            **kwargs | {"jittable": False},
        )
        self.method = method
        self.device = device
        self.gamma = gamma
        self.iterations = iterations
        self.calibrate = calibrate
        self.latest: Recovery | None = None
        self._plan: Plan | None = None

    @use_default_torch_modes()
    def call(
        self,
        t0_delays: Any,
        sampling_frequency: Any,
        probe_geometry: Any,
        initial_times: Any,
        tx_apodizations: Any = None,
        center_frequency: Any = None,
        sound_speed: Any = None,
        demodulation_frequency: Any = None,
        element_width: Any = None,
        t_peak: Any = None,
        tgc_gain_curve: Any = None,
        rx_aperture_indices: Any = None,
        lens_thickness: Any = None,
        lens_sound_speed: Any = None,
        waveforms_two_way: Any = None,
        selected_transmits: Any = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Return the multistatic data for `kwargs[self.key]`, and their scan parameters.

        The data are (frame, transmit, sample, receiver, channel), with 1 channel for RF and 2 for
        IQ. They have a frame axis only if `with_batch_dim` is set.
        """
        # zea passes the parameters that this signature names. Read them before any local is set.
        scan = {
            name: value
            for name, value in locals().items()
            if name not in ("self", "kwargs") and value is not None
        }
        raw_data = ops.convert_to_numpy(kwargs[self.key])
        recording = _build_recording(raw_data if self.with_batch_dim else raw_data[None], scan)
        plan = self._get_or_create_plan(recording)
        time_gain = recording.compute_multistatic_gain()[:, None]
        frames = []
        for index in range(recording.n_frames):
            self.latest = plan(recording.frame(index))
            frames.append(as_real(self.latest.mean.cpu() * time_gain))
        data = torch.stack(frames).numpy()
        multistatic = plan.multistatic
        arrays = build_transmit_parameters(multistatic) | {
            self.output_key: data if self.with_batch_dim else data[0],
            "t_peak": np.full(multistatic.n_elements, recording.pulse_peak_s),
            "tgc_gain_curve": time_gain[:, 0].numpy(),
        }
        tensors = {key: ops.convert_to_tensor(np.float32(array)) for key, array in arrays.items()}
        return tensors | dict.fromkeys(_STALE_KEYS) | {"n_ax": multistatic.n_samples}

    def _get_or_create_plan(self, recording: Recording) -> Plan:
        if self._plan and self._plan.acquisition.is_equal_to(recording.acquisition):
            recording.is_consistency_checked = self.latest is not None
        else:
            self.latest = None
            self._plan = Plan(
                recording.acquisition,
                self.method,
                device=self.device,
                gamma=self.gamma,
                iterations=self.iterations,
                calibrate=self.calibrate,
            )
        return self._plan


def _build_recording(raw_data: np.ndarray, scan: dict[str, Any]) -> Recording:
    """Return a validated `Recording` of zea's five-axis `raw_data` and its `scan` parameters."""
    if raw_data.ndim != 5 or raw_data.shape[4] not in (1, 2):
        raise InputError(
            f"data of shape {raw_data.shape} are not (frame, transmit, sample, receiver, channel)"
        )
    samples = raw_data if raw_data.shape[4] == 2 else raw_data[..., 0]
    values = {key: np.asarray(ops.convert_to_numpy(value)) for key, value in scan.items()}
    transmit_indices = values.pop("selected_transmits", slice(None))
    if "waveforms_two_way" in values:  # the only table that zea does not select by transmit
        values["waveforms_two_way"] = values["waveforms_two_way"][transmit_indices]
    if "tgc_gain_curve" in values:  # `Downsample` leaves it at the original sampling rate
        curve = values["tgc_gain_curve"]
        n_samples = raw_data.shape[2]
        decimation = max(round(len(curve) / n_samples), 1)
        values["tgc_gain_curve"] = curve[::decimation][:n_samples]
    source = build_in_memory_source("zea", samples, values, "(frame, transmit, sample, receiver)")
    recording = Recording(source)
    check_units(recording)
    return recording
