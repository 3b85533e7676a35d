"""Validates a saved measurement with pydantic. Import this module only to read a baseline."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from dbrefocus.errors import InputError
from dbrefocus.io.records import read_record


class Schema(BaseModel):
    """Converts no types, rejects NaN and infinity, and ignores keys that it does not declare."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True)


def read_validated_record[T: Schema](path: Path, kind: str, schema: type[T]) -> T:
    """Return the record at `path`, or raise InputError naming its first invalid field."""
    try:
        return schema.model_validate(read_record(path, kind))
    except ValidationError as error:
        first_error = error.errors()[0]
        field = ".".join(map(str, first_error["loc"]))
        raise InputError(
            f"{path} is incomplete or invalid: {field}: {first_error['msg']}"
        ) from error
