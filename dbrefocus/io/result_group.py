"""The `dbrefocus` group of a MATLAB or UFF result: the values that those formats do not define."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from dbrefocus.engine.runtime.limits import check_memory
from dbrefocus.errors import InputError
from dbrefocus.io.source import Source, check_metadata_size

#: The version of this group, and of where a UFF file keeps it; docs/files.md describes both.
FORMAT_VERSION = 2
GROUP_NAME = "dbrefocus"
#: The bytes of an HDF5 file with zea's root attributes, `probe` and `metadata`. Those are trees of
#: any types, which neither format can hold without loss.
_METADATA_NAME = "zea_metadata"


def write_result_group(
    parent: h5py.Group, zea_group: h5py.Group, source: Source, values: Mapping[str, Any]
) -> h5py.Group:
    """Create and return the `dbrefocus` group. Each array gets at least two axes, as in MATLAB.

    Args:
        parent: The group to create it in.
        zea_group: The `custom/dbrefocus` group of a zea result, copied one frame at a time.
        source: The result whose attributes, probe and metadata are stored.
        values: Additional arrays, by name.
    """
    group = parent.create_group(GROUP_NAME)
    settings = zea_group["settings"].asstr()[()].encode("utf-16-le")
    arrays = dict(zea_group) | {
        "format_version": np.array(float(FORMAT_VERSION)),
        "settings": np.frombuffer(settings, "<u2"),
        _METADATA_NAME: np.frombuffer(_serialize_metadata(source), np.uint8),
        **values,
    }
    for name, array in arrays.items():
        if array.ndim <= 2:
            group[name] = np.reshape(array[()], (*array.shape, 1, 1)[:2])
            continue
        has_sample_axes = name == "variance"  # stored in the axis order of the samples
        shape = (*array.shape[:2], *array.shape[:1:-1]) if has_sample_axes else array.shape
        dataset = group.create_dataset(name, shape, array.dtype)
        for index in range(len(array)):
            dataset[index] = array[index].mT if has_sample_axes else array[index]
    return group


def add_result_group(source: Source, group: h5py.Group) -> Source:
    """Return `source` with the values and the metadata in `group`, of any format version."""
    check_metadata_size("format_version", group["format_version"].shape)
    version = group["format_version"][0, 0]
    if version > FORMAT_VERSION:
        raise InputError(f"its format {version:g} needs a newer dbrefocus")
    values = dict(group)
    file_image = values.pop(_METADATA_NAME, None)
    if file_image is not None:
        check_memory(f"loading {_METADATA_NAME}", 3 * file_image.nbytes)
        metadata = h5py.File.in_memory(file_image[()].tobytes())
        source = replace(source, attributes=dict(metadata.attrs), groups=dict(metadata))
    for name, array in values.items():
        if array.shape[1:] == (1,):
            check_metadata_size(name, array.shape)
            values[name] = array[:, 0]
    # From version 2 the group stores the pulse delay and the lens separately, as zea does.
    scan = {
        key: array for key, array in source.scan_values.items() if key != "t_peak" or version < 2
    }
    return replace(source, scan_values=scan | values)


def _serialize_metadata(source: Source) -> bytes:
    with h5py.File.in_memory() as file:
        file.attrs.update(source.attributes)
        for name, group in source.groups.items():
            file.copy(group, name)
        file.flush()
        return file.id.get_file_image()
