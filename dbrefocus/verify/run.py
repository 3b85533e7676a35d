"""Collecting the checks that this machine can run, running them, and assigning their statuses."""

from collections.abc import Iterator, Mapping
from typing import Any

from dbrefocus.errors import InputError
from dbrefocus.kernels import Kernels
from dbrefocus.network import backends
from dbrefocus.verify.engine_checks import build_engine_checks, build_network_checks
from dbrefocus.verify.kernel_checks import Check, build_kernel_checks

#: An error may grow by this fraction of its magnitude in dB: 6 dB at −120, and 0.7 dB at −14.
_ALLOWED_GROWTH_FRACTION = 0.05
#: Errors below this are float32 rounding, which differs between processors.
_ROUNDING_FLOOR_DB = -125

type Row = dict[str, Any]
#: Saved errors in dB, by `get_check_key`. None marks a check that had no finite result.
type BaselineErrors = Mapping[tuple[str, str, str], float | None]


def verify_kernels(kernels: Kernels) -> list[Row]:
    """Check `kernels` and the methods that use them, and return the rows that `verify` saves.

    A check passed if the `status` of its row is "ok". Network back ends are not checked.
    """
    checks, _ = collect_checks(kernels, include_networks=False)
    return list(run_checks(checks, kernels, baseline_errors={}))


def collect_checks(kernels: Kernels, include_networks: bool) -> tuple[list[Check], list[str]]:
    """Return the checks for `kernels`, and the reason for each skipped network back end."""
    checks = build_kernel_checks() + build_engine_checks(kernels.device)
    skip_reasons = []
    if include_networks:
        for backend in backends.list_export_backends(kernels.device):
            try:
                backends.import_backend(backend)
            except InputError as error:
                skip_reasons.append(f"{backend}: {error}")
            else:
                checks += build_network_checks(backend)
    return checks, skip_reasons


def run_checks(
    checks: list[Check], kernels: Kernels, baseline_errors: BaselineErrors
) -> Iterator[Row]:
    """Yield each check's row, with its status against its tolerance and `baseline_errors`."""
    for check in checks:
        row: Row = {"backend": kernels.name, "subject": check.subject, "case": check.case}
        try:
            error_db = check.measure_error_db(kernels)
        except Exception as error:  # a custom kernel may raise anything
            yield row | {
                "error_db": None,
                "tolerance_db": check.tolerance_db,
                "status": f"failed: {error}",
            }
            continue
        key = get_check_key(row)
        baseline_db = baseline_errors.get(key)
        if error_db > check.tolerance_db:
            status = "miss"
        elif baseline_db is None and key in baseline_errors:
            status = "inconclusive: no finite error in the baseline"
        elif baseline_db is not None and _is_regression(error_db, baseline_db):
            status = "regression"
        else:
            status = "ok"
        yield row | {
            "error_db": error_db,
            "tolerance_db": check.tolerance_db,
            "baseline_db": baseline_db,
            "status": status,
        }


def _is_regression(error_db: float, baseline_db: float) -> bool:
    allowed_db = baseline_db + _ALLOWED_GROWTH_FRACTION * abs(baseline_db)
    return error_db > max(allowed_db, _ROUNDING_FLOOR_DB)


def get_check_key(row: Row) -> tuple[str, str, str]:
    """Return the key of a check. Custom kernels have the key of the back end that they replace."""
    return row["backend"].split("+")[0], row["subject"], row["case"]
