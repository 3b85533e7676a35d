"""Readers for a Verasonics workspace saved as a MATLAB file."""

import warnings
from collections.abc import Callable, Collection, Mapping
from io import BytesIO
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray
from scipy.io import loadmat

from dbrefocus.engine.preprocessing.layout import FrameExtractor
from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.errors import InputError
from dbrefocus.io.source import Source, build_scan_values
from dbrefocus.io.verasonics.setup import STRUCT_NAMES, VerasonicsSequence

#: Fields that are large or hold objects, and are not read.
_SKIPPED_FIELDS = "TXPD", "DisplayWindow", "info", "Wvfm1Wy", "Wvfm2Wy", "TriLvlWvfm"


def is_workspace(names: Collection[str]) -> bool:
    """Return whether a MATLAB file with the variables `names` is a Verasonics workspace."""
    has_structs = "RcvData" in names or {"Trans", "Receive"} <= set(names)
    return has_structs and "raw_data" not in map(str.lower, names)


def read_workspace(variable_streams: Mapping[str, BytesIO], track: str | None) -> Source:
    """Return the `Source` for `track` of a workspace up to v7, from `split_mat_variables`."""
    structs = {
        name: loadmat(variable_streams[name], simplify_cells=True)[name]
        for name in STRUCT_NAMES
        if name in variable_streams
    }

    def load_buffers() -> list[Any]:
        if "RcvData" not in variable_streams:
            return []
        cells = loadmat(variable_streams["RcvData"])["RcvData"]
        return [cell.T for cell in (cells.ravel() if cells.dtype.hasobject else [cells])]

    return _build_source("Verasonics", structs, load_buffers, track)


def read_workspace_73(file: h5py.File, track: str | None) -> Source:
    """Return the `Source` for `track` of a v7.3 workspace. Frames are read on demand."""
    from pymatreader import read_mat

    with warnings.catch_warnings(action="ignore"):  # about objects, in fields that are not used
        structs = read_mat(file.filename, STRUCT_NAMES, _SKIPPED_FIELDS)

    def load_buffers() -> list[Any]:
        if "RcvData" not in file:
            return []
        cells = file["RcvData"]
        return [file[cell] for cell in cells[()].ravel()] if cells.dtype.hasobject else [cells]

    return _build_source("Verasonics, v7.3", structs, load_buffers, track)


def _build_source(
    format_name: str,
    structs: Mapping[str, Any],
    load_buffers: Callable[[], list[Any]],
    track: str | None,
) -> Source:
    """`load_buffers` returns each buffer as (frame, channel, row) or, for one frame, 2-D."""
    sequence = VerasonicsSequence(structs, track)
    setup = sequence.setup
    layout = setup.layout
    buffers = load_buffers()
    buffer_index = sequence.buffer_number - 1
    if not 0 <= buffer_index < len(buffers) or buffers[buffer_index].ndim not in (2, 3):
        raise InputError(
            f"the Verasonics workspace lacks RcvData{{{sequence.buffer_number}}}, the echoes"
        )
    buffer = buffers[buffer_index]
    n_frames, n_channels, n_rows = (1, *buffer.shape)[-3:]
    layout.check_size(n_rows, n_channels)
    check_memory("reading one frame", 8 * n_channels * n_rows)
    extract_frame = FrameExtractor(layout, torch.device("cpu"))
    oldest_index = _get_oldest_frame_index(sequence, n_frames)

    def read_frame(index: int, transmit_indices: list[int]) -> NDArray[Any]:
        frame_index, part = divmod(index, layout.n_parts)
        # Read only the rows of this part, since an ensemble's buffer can hold hundreds of parts.
        first_row = int(layout.first_rows[part].min())
        rows = slice(first_row, int(layout.first_rows[part].max()) + 2 * layout.n_samples)
        ring_index = (oldest_index + frame_index) % n_frames
        values = buffer[ring_index, :, rows] if buffer.ndim == 3 else buffer[:, rows]
        frame = extract_frame(torch.from_numpy(values.astype(np.float32)).T, part, first_row)
        return frame[transmit_indices].numpy()

    acquisition = setup.acquisition
    scan_values = build_scan_values(acquisition, setup.center_frequency_hz, setup.frame_period_s)
    if setup.time_gain is not None:
        scan_values["tgc_gain_curve"] = setup.time_gain
    return Source(
        format=format_name,
        shape=(n_frames * layout.n_parts, *acquisition.frame_shape),
        is_iq=acquisition.is_iq,
        dtype=buffer.dtype,
        read_frame=read_frame,
        scan_values=scan_values,
        axes_description="(row, channel, frame)",
        track=sequence.track,
    )


def _get_oldest_frame_index(sequence: VerasonicsSequence, n_frames: int) -> int:
    """Return the start of the ring buffer. A saved subset of its frames is already in order."""
    descriptions = sequence.resource.get_structs("RcvBuffer")
    if sequence.buffer_number > len(descriptions):
        return 0
    description = descriptions[sequence.buffer_number - 1]
    is_complete = description.get_scalar("numFrames", n_frames) == n_frames
    return int(description.get_scalar("lastFrame", 0)) if is_complete else 0
