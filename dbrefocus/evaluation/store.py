"""The output directory of an evaluation: its settings, and one score file for each case."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dbrefocus.errors import InputError
from dbrefocus.evaluation.protocol import EXPERIMENTS, ExperimentCase
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.records import read_record, write_record

#: Stored scores stay valid when these change, so a run can be extended without repeating cases.
_EXTENSIBLE_SETTINGS = "experiments", "methods", "test_frames"
#: The scores of every case, unless its sampler diverged.
_SCORE_NAMES = "correlation", "nmse_db", "unscaled_nmse_db", "psnr_db", "ssim"


class ResultStore:
    """Resumable storage in `directory`: settings in `evaluation.json`, and scores in `cells/`.

    In every method, `zeta` is the ζ of a `dps` case that has none itself. Other methods ignore it.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._scores_directory = directory / "cells"
        self._settings_path = directory / "evaluation.json"

    def start_or_resume(self, settings: Mapping[str, Any], force: bool) -> None:
        """Resume an evaluation with `settings`, or start one.

        With `force`, an evaluation with conflicting settings is deleted instead of raising
        `InputError`. A directory with unrelated files is always rejected.
        """
        if not self.directory.parent.is_dir():
            raise InputError(f"the output directory {self.directory.parent} does not exist")
        if self._is_evaluation():
            if conflict := self._find_conflict(settings):
                if not force:
                    raise InputError(
                        f"{conflict}: choose a new directory, or pass --force to discard it"
                    )
                self._delete_results()
        elif self.directory.is_file() or any(self.directory.glob("[!.]*")):
            raise InputError(
                f"the output {self.directory} exists and is not an evaluation directory"
            )
        self.directory.mkdir(exist_ok=True)
        with write_atomically(self._settings_path, force=True) as temporary_path:
            write_record(temporary_path, "evaluate", {"settings": settings})
        self._scores_directory.mkdir(exist_ok=True)

    def _is_evaluation(self) -> bool:
        """Return whether the directory holds an evaluation, even with a corrupt settings file."""
        if self._settings_path.is_file() and self._scores_directory.is_dir():
            return True
        paths = self._settings_path, *self._scores_directory.glob("*.json")
        return any(_try_read_record(path) for path in paths)

    def _find_conflict(self, settings: Mapping[str, Any]) -> str | None:
        """Return why the stored scores cannot be used with `settings`, or None if they can."""
        try:
            stored_settings = read_record(self._settings_path, "evaluate").get("settings")
        except (InputError, OSError) as error:
            return f"the evaluation cannot resume ({error})"
        if not isinstance(stored_settings, dict):
            return f"the evaluation cannot resume ({self._settings_path} holds no settings)"
        # The JSON round trip converts tuples to lists, as in the stored settings.
        for name, value in json.loads(json.dumps(settings)).items():
            if name not in _EXTENSIBLE_SETTINGS and stored_settings.get(name) != value:
                return (
                    f"{self.directory} holds an evaluation with another {name} "
                    f"({stored_settings.get(name)!r}, not {value!r})"
                )
        return None

    def _delete_results(self) -> None:
        shutil.rmtree(self._scores_directory, ignore_errors=True)
        figure_names = [f"{experiment}.png" for experiment in EXPERIMENTS]
        for name in ("results.csv", "report.html", *figure_names):
            (self.directory / name).unlink(missing_ok=True)

    def has_scores(self, case: ExperimentCase, zeta: float | None) -> bool:
        """Return whether `case` has a valid score file. A corrupt one counts as missing."""
        return _read_scores(self._get_scores_path(case, zeta)) is not None

    def write_scores(
        self, case: ExperimentCase, zeta: float | None, scores: Mapping[str, Any]
    ) -> None:
        """Write the `scores` of `case` atomically, with a SHA-256 digest."""
        path = self._get_scores_path(case, zeta)
        with write_atomically(path, force=True) as temporary_path:
            digest = _compute_digest(path, scores)
            write_record(temporary_path, "evaluate", {"scores": scores, "sha256": digest})

    def read_row(self, case: ExperimentCase, zeta: float | None) -> dict[str, Any]:
        """Return the fields of `case` merged with its stored scores."""
        path = self._get_scores_path(case, zeta)
        scores = _read_scores(path)
        if scores is None:
            raise InputError(
                f"{path} is missing or damaged: run the command again, "
                f"with {self.directory} shared by every machine"
            )
        return asdict(case) | {"zeta": _resolve_zeta(case, zeta)} | scores

    def _get_scores_path(self, case: ExperimentCase, zeta: float | None) -> Path:
        return self._scores_directory / f"{case.name}_{_resolve_zeta(case, zeta) or 0}.json"


def _resolve_zeta(case: ExperimentCase, default_zeta: float | None) -> float | None:
    return (case.zeta or default_zeta) if case.method == "dps" else None


def _try_read_record(path: Path) -> dict[str, Any]:
    """Return the record at `path`, or an empty one if the file is missing or unreadable."""
    try:
        return read_record(path, "evaluate")
    except (InputError, OSError):
        return {}


def _read_scores(path: Path) -> dict[str, Any] | None:
    """Return the scores at `path`, or None if the file is missing or corrupt."""
    record = _try_read_record(path)
    scores = record.get("scores")
    if not isinstance(scores, dict):
        return None
    if "sha256" in record:
        return scores if record["sha256"] == _compute_digest(path, scores) else None
    # Older files have no digest, so only their structure can be validated.
    has_numbers = all(isinstance(scores.get(name), float) for name in _SCORE_NAMES)
    is_complete = isinstance(scores.get("backend"), str) and (has_numbers or scores.get("diverged"))
    return scores if is_complete else None


def _compute_digest(path: Path, scores: Mapping[str, Any]) -> str:
    """Return the SHA-256 of the file name and `scores`, rounded as `write_record` rounds them."""
    rounded = json.loads(json.dumps(scores), parse_float=lambda text: f"{float(text):.6g}")
    return hashlib.sha256(json.dumps([path.name, rounded]).encode()).hexdigest()
