"""Detects the format of a file, and opens it as a `Recording`."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import h5py
from scipy.io.matlab import MatReadError

from dbrefocus.errors import InputError
from dbrefocus.io.array_reader import read_mat, read_mat_73, read_npz, split_mat_variables
from dbrefocus.io.recording import Recording
from dbrefocus.io.source import Source, TrackRequiredError
from dbrefocus.io.uff_reader import list_channel_data_names, read_uff
from dbrefocus.io.units import check_units
from dbrefocus.io.unread_variables import check_unread_variables
from dbrefocus.io.verasonics.reader import is_workspace, read_workspace, read_workspace_73
from dbrefocus.io.zea_reader import read_zea

#: The exceptions that the underlying libraries raise for a truncated or malformed file.
_CORRUPT_FILE_ERRORS = (
    OSError,
    LookupError,
    RuntimeError,
    ValueError,
    TypeError,
    AttributeError,
    AssertionError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
    MatReadError,
)


@contextmanager
def open_recording(
    path: Path | str, transmits: Sequence[int] | None = None, track: str | None = None
) -> Iterator[Recording]:
    """Open a zea, UFF, Verasonics, MATLAB or NumPy file. An invalid file raises `InputError`.

    Args:
        path: The file, which stays open until the context exits.
        transmits: The indices of the transmits to read. The default is all of them.
        track: The label of the track to read. It is required if the file has several.
    """
    path = Path(path)
    with ExitStack() as stack:
        with _prefix_errors_with_path(path):
            recording = Recording(_open_source(path, track, stack), transmits)
            if recording.has_scan_value("listening"):
                _apply_receive_mask(recording)
            check_units(recording)
            check_unread_variables(recording)
        yield recording


def list_track_labels(path: Path) -> Sequence[str | None]:
    """Return the values of `track` that select each track of `path`; [None] if it has only one."""
    with ExitStack() as stack, _prefix_errors_with_path(path):
        try:
            _open_source(path, None, stack)
        except TrackRequiredError as error:
            return error.labels
    return [None]


def _apply_receive_mask(recording: Recording) -> None:
    """Combine the file's `listening` with the mask that its channels and samples imply."""
    acquisition = recording.acquisition
    mask = recording.read_per_transmit_array("listening", acquisition.n_elements) != 0
    if acquisition.listening is not None:
        mask &= acquisition.listening
    recording.acquisition = replace(acquisition, listening=mask)


def _open_source(path: Path, track: str | None, stack: ExitStack) -> Source:
    """Return the `Source` from the reader for the format of `path`. `stack` closes the file."""
    with suppress(ModuleNotFoundError):  # files without Blosc compression need no plugin
        import hdf5plugin  # noqa: F401  (registers zea's Blosc)

    if not path.is_file():
        raise InputError("is not a file" if path.exists() else "no such file")
    file = stack.enter_context(h5py.File(path)) if h5py.is_hdf5(path) else None
    if file and list_channel_data_names(file):
        return read_uff(file, track)
    is_matlab = file and ("raw_data" in map(str.lower, file) or _has_matlab_header(path))
    if file and not is_matlab and ("tracks" in file or "scan" in file):
        return read_zea(file, track)
    if file and is_workspace(list(file)):
        return read_workspace_73(file, track)
    variables = split_mat_variables(path) if not file and path.suffix.lower() == ".mat" else None
    if variables and is_workspace(variables):
        return read_workspace(variables, track)
    if track is not None:
        raise InputError("it has no tracks: only zea, UFF and Verasonics files do")
    if file and (is_matlab or path.suffix.lower() == ".mat"):
        return read_mat_73(file)
    if file:
        raise InputError("not a zea, UFF or MATLAB file: no tracks, channel data or raw_data")
    if path.suffix.lower() in (".mat", ".npz"):
        return read_npz(path) if variables is None else read_mat(variables)
    raise InputError("not an HDF5 file (zea or UFF), and not named .mat or .npz")


def _has_matlab_header(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(6) == b"MATLAB"


@contextmanager
def _prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Re-raise input errors and `_CORRUPT_FILE_ERRORS` as an `InputError` that names `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except _CORRUPT_FILE_ERRORS as error:
        raise InputError(f"{path}: cannot be read, and may be damaged: {error}") from error
