"""Atomic file output: a file is written completely or not at all."""

import errno
import mimetypes
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from dbrefocus.errors import InputError

_MIME_SUFFIXES = {
    suffix for suffix, mime_type in mimetypes.types_map.items() if "octet" not in mime_type
}
#: Suffixes that imply a file format. With any other suffix, a command writes its default format.
_FORMAT_SUFFIXES = _MIME_SUFFIXES | {
    ".dcm",
    ".gz",
    ".hdf5",
    ".mat",
    ".mkv",
    ".nii",
    ".npy",
    ".npz",
    ".onnx",
    ".pt",
    ".uff",
    ".webp",
}
_NO_SPACE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def write_atomically(
    path: Path, force: bool, input_path: Path | None = None, suffixes: Sequence[str] = ()
) -> Iterator[Path]:
    """Yield a temporary path to write, and move it to `path` on success.

    The parameters are those of `check_output`.
    """
    check_output(path, force, input_path, suffixes)
    try:
        with TemporaryDirectory(dir=path.parent, prefix=".dbrefocus-") as directory:
            temporary_path = Path(directory, path.name)
            yield temporary_path
            commit_file(temporary_path, path, force)
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRNOS:
            raise
        # Report `path`: the original error names a temporary file, or none.
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


def check_output(
    path: Path, force: bool, input_path: Path | None = None, suffixes: Sequence[str] = ()
) -> None:
    """Raise `InputError` unless `path` can be used as an output file.

    Args:
        path: The output file.
        force: Whether an existing file may be replaced.
        input_path: A file that must never be replaced, even with `force`.
        suffixes: The formats that the caller can write. If empty, any suffix is accepted.
    """
    if not path.parent.is_dir():
        raise InputError(f"the output directory {path.parent} does not exist")
    if path.exists() and not path.is_file():
        raise InputError(f"the output {path} is a directory or a device, not a file")
    if input_path and path.exists() and path.samefile(input_path):
        raise InputError(f"the output {path} is the input: choose another name")
    if suffixes and path.suffix.lower() in _FORMAT_SUFFIXES.difference(suffixes):
        raise InputError(
            f"this command cannot write {path.suffix} files: use {', '.join(suffixes)}"
        )
    _check_overwrite(path, force)


def commit_file(temporary_path: Path, path: Path, force: bool) -> None:
    """Flush `temporary_path` to disk and rename it to `path`. Replacing a file needs `force`."""
    with temporary_path.open("r+b") as file:
        os.fsync(file.fileno())
    _check_overwrite(path, force)  # it may have appeared during a long run
    if path.exists():  # the new file must not be readable by more users than the old one
        shutil.copymode(path, temporary_path)
        if os.name == "posix":
            with suppress(PermissionError):
                status = path.stat()
                user_id = status.st_uid if os.geteuid() == 0 else -1
                os.chown(temporary_path, user_id, status.st_gid)
    temporary_path.replace(path)


def _check_overwrite(path: Path, force: bool) -> None:
    if path.exists() and not force:
        raise InputError(f"{path} already exists: pass --force to replace it")
