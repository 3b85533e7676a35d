"""A digest stored in each simulated subject's file, by which a later run detects damage."""

import hashlib
from pathlib import Path

import h5py
import numpy as np

from dbrefocus.errors import InputError

_GROUP = "custom/dbrefocus"
_ATTRIBUTE = "content_sha256"


def store_subject_digest(path: Path) -> None:
    """Store the SHA-256 of the datasets in the HDF5 file `path` as an attribute of that file."""
    with h5py.File(path, "r+") as file:
        file[_GROUP].attrs[_ATTRIBUTE] = np.bytes_(_compute_digest(file))


def check_subject_digest(path: Path) -> None:
    """Raise InputError unless `path` is readable and matches its digest. Older files have none."""
    try:
        with h5py.File(path) as file:
            expected = file[_GROUP].attrs.get(_ATTRIBUTE) if _GROUP in file else None
            if expected is not None and expected != _compute_digest(file):
                raise ValueError("its contents do not match their SHA-256")
    except (OSError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}): delete it, and the same command simulates it again"
        ) from error


def _compute_digest(file: h5py.File) -> bytes:
    digest = hashlib.sha256()

    def add_dataset(name: str, item: object) -> None:
        if isinstance(item, h5py.Dataset):
            digest.update(f"{name} {item.shape}".encode())
            digest.update(np.ascontiguousarray(item[()]).data)

    file.visititems(add_dataset)
    return digest.hexdigest().encode()
