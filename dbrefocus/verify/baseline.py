"""Reading a saved `verify` run. This module needs pydantic, so import it lazily."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from dbrefocus.io.record_schema import Schema, read_validated_record
from dbrefocus.verify.kernel_checks import MAX_ERROR_DB
from dbrefocus.verify.run import BaselineErrors, get_check_key


class _StoredCheck(Schema):
    backend: str
    subject: str
    case: str
    error_db: Annotated[float, Field(ge=-MAX_ERROR_DB, le=MAX_ERROR_DB)] | None


class _StoredRun(Schema):
    checks: list[_StoredCheck]


def read_baseline_errors(path: Path) -> BaselineErrors:
    """Return each check's error in dB, or None if the check raised or its result was not finite."""
    errors_db = {}
    for check in read_validated_record(path, "verify", _StoredRun).checks:
        key = get_check_key(check.model_dump())
        errors_db[key] = None if check.error_db == MAX_ERROR_DB else check.error_db
    return errors_db
