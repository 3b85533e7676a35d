"""Stores an unfinished result in a directory beside the output, so that a later run resumes."""

import json
import shutil
import zlib
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from dbrefocus.errors import InputError
from dbrefocus.io.atomic import write_atomically
from dbrefocus.io.result_layout import ResultLayout

FORMAT_VERSION = 3


class PartialResult:
    """The temporary result file, its job description, and one journal for each process.

    A journal entry holds a checksum of the frame as written. It is valid while that matches.
    """

    def __init__(self, output_path: Path) -> None:
        self.directory = output_path.with_name(f"{output_path.name}.unfinished")
        self.temporary_path = self.directory / "draft.hdf5"
        self._job_path = self.directory / "dbrefocus-job.json"
        self._layout_path = self.directory / "dbrefocus-layout.json"

    @contextmanager
    def lock_job(
        self,
        job: Mapping[str, Any],
        force: bool,
        preallocate_file: Callable[[Path], None],
        compute_frame_digest: Callable[[int], str | None],
    ) -> Iterator[None]:
        """Lock the directory, and resume or start `job`. On exit, it is kept if it has frames.

        Args:
            job: A JSON-serialisable description of the input and options. Resuming needs a match.
            force: Whether to discard a partial result that is corrupt or from another job.
            preallocate_file: Writes the empty result file at a path.
            compute_frame_digest: Returns the digest of an input frame, to verify that the
                completed frames came from the same input.
        """
        job_json = json.dumps({"format_version": FORMAT_VERSION, **job})
        names = [path.name for path in self.directory.iterdir()] if self.directory.exists() else []
        if names and not any(name.startswith("dbrefocus-") for name in names):
            raise InputError(f"{self.directory} is in the way, and is not an unfinished result")
        self.directory.mkdir(0o700, exist_ok=True)
        try:
            lock = FileLock(self.directory / "dbrefocus-lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another run is writing {self.directory}") from None
        with lock:
            is_resumed = False
            if self._has_work():
                try:
                    self._resume_job(job_json, compute_frame_digest)
                    is_resumed = True
                except _CannotResumeError:
                    if not force:
                        raise
            try:
                if not is_resumed:
                    self._start_job(job_json, preallocate_file)
                yield
            finally:
                if not self._has_work():
                    self.remove_directory()

    def read_completed_frames(self) -> dict[int, str]:
        """Return the input digest of each intact frame, by index. This reads all those frames."""
        return self._read_journal("digest")

    def read_invalid_frames(self) -> dict[int, str]:
        """Return the cause for each frame that is marked invalid. Every run retries them."""
        invalid_frames = self._read_journal("bad")
        completed_frames = self._read_journal("digest", invalid_frames.keys())
        return {
            index: cause
            for index, cause in sorted(invalid_frames.items())
            if index not in completed_frames
        }

    def append_journal_entry(
        self, rank: int, index: int, kind: Literal["digest", "bad"], text: str
    ) -> None:
        """Record frame `index`, already written, in the journal of process `rank`.

        `text` is the input frame's digest if `kind` is "digest", and the cause if it is "bad".
        """
        checksum = self._compute_checksum(self._read_layout()[0], index, kind, text)
        with (self.directory / f"done-{rank}.jsonl").open("a") as journal:
            journal.write("\n" + json.dumps([index, kind, text, checksum]))

    def _read_journal(
        self, requested_kind: str, indices: Container[int] | None = None
    ) -> dict[int, str]:
        """Return the text of each intact entry of `requested_kind`, for `indices` or all frames."""
        layout = self._verify_layout()
        frames = {}
        for entry in self._read_entries():
            match entry:
                case [int(index), kind, str(text), checksum] if (
                    kind == requested_kind
                    and 0 <= index < layout.frame_count
                    and (indices is None or index in indices)
                    and checksum == self._compute_checksum(layout, index, kind, text)
                ):
                    frames[index] = text
        return frames

    def _read_entries(self) -> Iterator[list[Any]]:
        for journal in self.directory.glob("done-*.jsonl"):
            try:
                lines = journal.read_bytes().splitlines()
            except OSError:  # its frames are recovered again
                continue
            for line in lines:
                with suppress(ValueError):  # a killed process may have truncated the line
                    entry = json.loads(line)
                    if isinstance(entry, list):
                        yield entry

    def _has_work(self) -> bool:
        """Return whether a journal of any format version lists a recovered frame, intact or not."""
        return self.temporary_path.exists() and any(
            entry[1:2] != ["bad"] for entry in self._read_entries()
        )

    def _compute_checksum(self, layout: ResultLayout, index: int, kind: str, text: str) -> int:
        prefix = json.dumps([index, kind, text]).encode()
        return layout.compute_frame_checksum(self.temporary_path, index, prefix)

    def _read_layout(self) -> tuple[ResultLayout, int]:
        """Return the stored layout, and the checksum of the temporary file's structure."""
        with _report_corruption(self._layout_path):
            content, checksum = json.loads(self._layout_path.read_bytes())
            if zlib.crc32(json.dumps(content).encode()) != checksum:
                raise ValueError("it does not match its checksum")
            return ResultLayout(**content["layout"]), content["structure_crc32"]

    def _verify_layout(self) -> ResultLayout:
        layout, checksum = self._read_layout()
        with _report_corruption(self.temporary_path):
            if layout.compute_structure_checksum(self.temporary_path) != checksum:
                raise ValueError("its size or structure has changed")
        return layout

    def remove_directory(self) -> None:
        """Delete the partial result, ignoring errors."""
        shutil.rmtree(self.directory, ignore_errors=True)

    def _resume_job(self, job_json: str, compute_frame_digest: Callable[[int], str | None]) -> None:
        """Verify that the stored job is `job_json`, and clear the frames that are not intact."""
        with _report_corruption(self._job_path):
            is_same_job = json.loads(self._job_path.read_bytes()) == json.loads(job_json)
        completed_frames = self.read_completed_frames() if is_same_job else {}
        if not is_same_job or any(
            compute_frame_digest(index) != digest
            for index, digest in sorted(completed_frames.items())
        ):
            raise _CannotResumeError(
                f"{self.directory} holds frames from another input, version or options: "
                "repeat that command to resume it, or pass --force to discard it"
            )
        layout = self._read_layout()[0]
        for index in set(range(layout.frame_count)) - completed_frames.keys():
            layout.clear_frame(self.temporary_path, index)

    def _start_job(self, job_json: str, preallocate_file: Callable[[Path], None]) -> None:
        for stale_path in (
            *self.directory.glob("done-*.jsonl"),
            self.temporary_path,
            self._job_path,
            self._layout_path,
        ):
            if stale_path.is_dir():
                shutil.rmtree(stale_path)
            stale_path.unlink(missing_ok=True)
        with write_atomically(self.temporary_path, force=True) as temporary_path:
            preallocate_file(temporary_path)
        layout = ResultLayout.from_file(self.temporary_path)
        checksum = layout.compute_structure_checksum(self.temporary_path)
        content = {"layout": asdict(layout), "structure_crc32": checksum}
        layout_json = json.dumps([content, zlib.crc32(json.dumps(content).encode())])
        for path, text in ((self._layout_path, layout_json), (self._job_path, job_json)):
            with write_atomically(path, force=True) as temporary_path:
                temporary_path.write_text(text)


class _CannotResumeError(InputError):
    """The unfinished result is damaged or belongs to another job, so `force` discards it."""


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:
        raise _CannotResumeError(
            f"{path} is damaged ({error}): restore it, or pass --force to start again"
        ) from error
