"""Uniform access to MATLAB structs, whichever library loaded them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbrefocus.errors import InputError


@dataclass(frozen=True, eq=False)
class Struct:
    """A struct's `fields`, and its MATLAB expression `name` for error messages.

    An empty field counts as missing, as it does in a struct array.
    """

    name: str
    fields: Mapping[str, Any]

    def has_field(self, key: str) -> bool:
        """Return whether field `key` exists and is not empty."""
        value = self.fields.get(key)
        return value is not None and (isinstance(value, Mapping | list) or np.size(value) > 0)

    def get_array(self, key: str) -> NDArray[np.float64]:
        """Return field `key` as float64. Raise `InputError` if it is missing or not numeric."""
        if not self.has_field(key):
            raise InputError(f"{self.name}.{key} is missing: save the workspace after VSX has run")
        try:
            return np.asarray(self.fields[key], dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.name}.{key} must hold numbers") from error

    def get_scalar(self, key: str, default: float | None = None) -> float:
        """Return the first value of field `key`, or `default` if the field is missing.

        Some fields repeat their value for each channel.
        """
        if default is not None and not self.has_field(key):
            return default
        value = float(self.get_array(key).flat[0])
        if not np.isfinite(value):
            raise InputError(f"{self.name}.{key} is not finite: {value}")
        return value

    def get_string(self, key: str, default: str) -> str:
        """Return field `key` as a string, or `default` if it is missing."""
        return str(self.fields[key]) if self.has_field(key) else default

    def get_structs(self, key: str) -> list["Struct"]:
        """Return the items of the struct array `key`, or an empty list if it is missing.

        The array may be stored as a list of mappings, or as one mapping of lists.
        """
        if not self.has_field(key):
            return []
        value = self.fields[key]
        name = f"{self.name}.{key}".lstrip(".")
        if isinstance(value, Mapping):
            is_array = value and all(isinstance(item, list) for item in value.values())
            if not is_array:
                return [Struct(name, value)]
            value = [
                dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)
            ]
        if not isinstance(value, list | tuple) or not all(
            isinstance(item, Mapping) for item in value
        ):
            raise InputError(f"{name} must be a struct, or dictionaries in Python")
        return [Struct(f"{name}({number})", item) for number, item in enumerate(value, 1)]

    def get_struct(self, key: str) -> "Struct":
        """Return the first item of the struct array `key`, or an empty struct if it is missing."""
        return next(iter(self.get_structs(key)), Struct(f"{self.name}.{key}".lstrip("."), {}))

    def resolve_reference(self, key: str, structs: list["Struct"], array_name: str) -> "Struct":
        """Return the item of `structs` at the 1-based index in field `key`, which defaults to 1.

        `array_name` is the MATLAB name of `structs`, for the error message.
        """
        number = int(self.get_scalar(key, 1))
        if not 1 <= number <= len(structs):
            raise InputError(f"{self.name}.{key} is {number}, but {array_name} has {len(structs)}")
        return structs[number - 1]
