"""Lists the variables of a file that no key reads, with the fields of its structs."""

import pickletools
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray
from scipy.io.matlab import MatlabFunction, MatlabOpaque

from dbrefocus.engine.acquisition.description import MAX_ELEMENTS, MAX_TRANSMITS

#: A dotted path, and its values. They are empty unless numeric and of a scan's shape, and None
#: inside a pickle, where they are unknown.
type Variable = tuple[str, NDArray[Any] | None]
NO_VALUES = np.empty(0)
_MEMO_OPCODES = "MEMOIZE", "BINPUT", "LONG_BINPUT", "FRAME"


def has_scan_shape(shape: tuple[int, ...], dtype: np.dtype[Any], sizes: Collection[int]) -> bool:
    """Return whether this is a numeric scalar, vector or table whose axes have one of `sizes`."""
    axes = [size for size in shape if size != 1]
    is_small = len(axes) <= 2 and np.prod(axes, dtype=float) <= MAX_TRANSMITS * MAX_ELEMENTS
    return dtype.kind in "biufc" and is_small and all(size in sizes for size in axes)


def list_array_variables(path: str, array: Any, sizes: Collection[int]) -> Iterator[Variable]:
    """Yield the variables in a loaded `array`, stacking cell arrays and struct array fields.

    `path` is its dotted name, and `sizes` are the axis lengths that a scan value can have.
    """
    if not isinstance(array, np.ndarray) or isinstance(array, MatlabOpaque | MatlabFunction):
        yield path, NO_VALUES
    elif array.dtype.names:
        for name in array.dtype.names:
            yield from list_array_variables(f"{path}.{name}", array[name], sizes)
    elif not array.dtype.hasobject:
        yield path, array if has_scan_shape(array.shape, array.dtype, sizes) else NO_VALUES
    elif array.size > 1 and array.size in sizes and _are_stackable(list(array.flat)):
        yield from list_array_variables(path, np.stack(list(array.flat)), sizes)
    elif array.size:
        yield from list_array_variables(path, array.flat[0], sizes)


def list_hdf5_variables(path: str, item: Any, sizes: Collection[int]) -> Iterator[Variable]:
    """Yield the variables in an HDF5 group or dataset, as `list_array_variables` does.

    In MATLAB v7.3, cell arrays and struct arrays hold references, which are followed.
    """
    if isinstance(item, h5py.Group):
        for name, child in item.items():
            yield from list_hdf5_variables(f"{path}.{name}", child, sizes)
    elif not isinstance(item, h5py.Dataset) or not item.size:
        yield path, NO_VALUES
    elif h5py.check_ref_dtype(item.dtype) and item.size in (1, *sizes):
        cells = [_load_numbers(item.file[reference], sizes) for reference in np.ravel(item[()])]
        yield from list_array_variables(
            path, np.stack(cells) if _are_stackable(cells) else NO_VALUES, sizes
        )
    else:
        yield path, _load_numbers(item, sizes)


def list_pickle_variables(path: str, data: bytes) -> Iterator[Variable]:
    """Yield the keys of a pickled dictionary, with their numeric values. Nothing is unpickled."""
    for (_, name), (_, value) in pairwise(_list_opcodes(data)):
        if isinstance(name, str) and name.isidentifier():
            yield f"{path}.{name}", np.array(float(value)) if _is_number(value) else None


def is_pickled_none(data: bytes) -> bool:
    """Return whether `data` is what `numpy.savez` stores for None."""
    names = [name for name, _ in _list_opcodes(data)]
    return names[-6:] == ["EMPTY_LIST", "NONE", "APPEND", "TUPLE", "BUILD", "STOP"]


def _list_opcodes(data: bytes) -> list[tuple[str, Any]]:
    """Return the (name, argument) of each pickle opcode, without the memo bookkeeping."""
    opcodes = []
    with suppress(ValueError):  # `data` may be only the start of the pickle
        for opcode, argument, _ in pickletools.genops(data):
            if opcode.name not in _MEMO_OPCODES:
                opcodes.append((opcode.name, None if "GET" in opcode.name else argument))
    return opcodes


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 64)


def _are_stackable(cells: list[Any]) -> bool:
    return all(
        type(cell) is np.ndarray and cell.dtype.kind in "biufc" and cell.shape == cells[0].shape
        for cell in cells
    )


def _load_numbers(item: Any, sizes: Collection[int]) -> NDArray[Any]:
    """Return a numeric dataset of a scan value's shape in MATLAB's axis order, else `NO_VALUES`."""
    if not isinstance(item, h5py.Dataset) or item.shape is None:
        return NO_VALUES
    # MATLAB stores text, objects and the shape of an empty array as integers.
    is_encoded = item.attrs.get("MATLAB_class") in (b"char", "char") or any(
        name in item.attrs for name in ("MATLAB_empty", "MATLAB_object_decode")
    )
    is_loaded = not is_encoded and has_scan_shape(item.shape, item.dtype, sizes)
    return np.asarray(item[()]).T if is_loaded else NO_VALUES
