"""Resumable recovery of a recording's frames into a result file, in one or more processes.

A `result_index` counts the frames of the result, and a `frame_index` those of the recording. They
differ when `--frames` selects a subset.
"""

import hashlib
import math
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import h5py
from torch import Tensor

from dbrefocus.cli.processes import ProcessGroup
from dbrefocus.engine.acquisition.image_grid import ImageGrid
from dbrefocus.engine.plan import WAVE_METHODS, Plan
from dbrefocus.engine.runtime.progress import ProgressCallback, ignore_progress
from dbrefocus.errors import BadFrameError, DivergedError, InputError, UnexplainedFrameError
from dbrefocus.imaging.stored_deviation import StoredDeviationEstimator, build_deviation_grid
from dbrefocus.io.atomic import commit_file, write_atomically
from dbrefocus.io.conversion import CONVERTERS_BY_SUFFIX
from dbrefocus.io.formats import open_recording
from dbrefocus.io.partial_result import PartialResult
from dbrefocus.io.recording import Recording
from dbrefocus.io.zea_writer import RESULT_GROUP, ResultWriter, preallocate_result_file

#: Frames per batch under `wave`. Two frames and their mirror images fill a 512-bit vector.
_WAVE_BATCH_SIZE = 2
#: Invalid frames listed in one message. The result file marks all of them.
_MAX_LISTED_ERROR_COUNT = 10
_FLOAT32_BYTES = 4


def recover_frames(
    recording: Recording,
    plan: Plan,
    settings: dict[str, Any],
    process_group: ProcessGroup,
    output_path: Path,
    force: bool,
    progress: ProgressCallback,
) -> dict[int, str]:
    """Recover the frames that no earlier run has completed, and commit the result file.

    Args:
        settings: Stored in the result, and compared on resuming. Its "frames" (None for all),
            "samples" and "seed" also control the recovery.
        force: Replace an existing output, and discard the partial result of a different job.

    Returns:
        On rank 0, the error message of each invalid frame by result index; otherwise nothing.
    """
    frame_indices = _get_frame_indices(recording, settings)
    job = {"settings": settings, "scan_sha256": recording.source.compute_fingerprint()}
    partial_result = PartialResult(output_path)
    copy_count = 2 if output_path.suffix.lower() in CONVERTERS_BY_SUFFIX else 1
    preallocate_file = partial(_preallocate_result, recording, plan, settings, copy_count)

    def compute_input_digest(result_index: int) -> str | None:
        with suppress(BadFrameError):
            return _compute_frame_digest(recording.frame(frame_indices[result_index]))
        return None

    with ExitStack() as stack:
        if process_group.rank == 0:
            job_lock = partial_result.lock_job(job, force, preallocate_file, compute_input_digest)
            stack.enter_context(job_lock)
        process_group.wait_at_barrier()
        if not partial_result.temporary_path.exists():
            raise InputError(f"{partial_result.directory} is not shared by every process's machine")
        _ShardWorker(recording, plan, settings, process_group, partial_result, progress).run_shard()
        process_group.wait_at_barrier()
        if process_group.rank != 0:
            return {}
        completed_frames = partial_result.read_completed_frames()
        frame_errors = partial_result.read_invalid_frames()
        missing_count = len(frame_indices) - len(completed_frames) - len(frame_errors)
        if missing_count > 0:
            raise InputError(
                f"{partial_result.directory} lacks {missing_count} of {len(frame_indices)} "
                "frames: run the command again"
            )
        if not completed_frames:
            raise InputError(format_frame_errors(frame_errors))
        _commit_result(partial_result.temporary_path, output_path, force)
    return frame_errors


def format_frame_errors(frame_errors: dict[int, str]) -> str:
    """Return the first messages of `frame_errors` on one line, with a count of the rest."""
    messages = list(frame_errors.values())[:_MAX_LISTED_ERROR_COUNT]
    if omitted_count := len(frame_errors) - len(messages):
        messages.append(f"and {omitted_count} more frames")
    return "; ".join(messages)


class _ShardWorker:
    """Recovers one process's shard: the result indices equal to its rank modulo the world size."""

    def __init__(
        self,
        recording: Recording,
        plan: Plan,
        settings: dict[str, Any],
        process_group: ProcessGroup,
        partial_result: PartialResult,
        progress: ProgressCallback,
    ) -> None:
        self._recording = recording
        self._plan = plan
        self._settings = settings
        self._process_group = process_group
        self._partial_result = partial_result
        self._progress = progress if process_group.rank == 0 else ignore_progress
        self._frame_indices = _get_frame_indices(recording, settings)
        self._writer = ResultWriter(partial_result.temporary_path, recording)
        grid = _build_map_grids(plan, settings).get("deviation")
        gain = recording.compute_multistatic_gain()
        self._deviation_estimator = (
            StoredDeviationEstimator(plan.multistatic, grid, gain, plan.kernels) if grid else None
        )

    def run_shard(self) -> None:
        """Recover the shard's pending frames.

        All other frames before them go through `Plan.skip_frame`, so that every process builds the
        same tables and calibrations as a single uninterrupted run.
        """
        group = self._process_group
        shard_indices = set(range(group.rank, len(self._frame_indices), group.world_size))
        pending_indices = shard_indices - self._partial_result.read_completed_frames().keys()
        # The other methods may diverge, or have no work in common between frames.
        batch_size = _WAVE_BATCH_SIZE if self._plan.method == "wave" else 1
        visited_indices = range(max(pending_indices, default=-1) + 1)
        for is_pending, indices in groupby(visited_indices, pending_indices.__contains__):
            if is_pending:
                for batch_indices in batched(indices, batch_size):
                    self._recover_batch(batch_indices)
            else:
                for result_index in indices:
                    with suppress(BadFrameError):
                        self._plan.skip_frame(partial(self._read_frame_to_device, result_index))

    def _recover_batch(self, result_indices: Sequence[int]) -> None:
        pending_frames = {}
        for result_index in result_indices:
            try:
                pending_frames[result_index] = self._read_frame(result_index)
            except BadFrameError as error:
                self._mark_frame_invalid(result_index, error)

        def report_progress(batch_fraction: float) -> None:
            completed_count = result_indices[0] + batch_fraction * len(result_indices)
            self._progress(completed_count / len(self._frame_indices))

        estimator = self._deviation_estimator
        while pending_frames:  # an invalid frame ends its batch, and the rest start a new one
            seeds = [self._settings["seed"] + self._frame_indices[k] for k in pending_frames]
            recoveries = self._plan.batch(
                list(pending_frames.values()), self._settings["samples"], seeds, report_progress
            )
            for result_index in list(pending_frames):
                frame = pending_frames.pop(result_index)
                try:
                    recovery = next(recoveries)
                    deviation = estimator(recovery) if estimator else None
                    self._writer.write_frame(result_index, recovery, deviation)
                except BadFrameError as error:
                    self._mark_frame_invalid(result_index, error)
                    break
                self._partial_result.append_journal_entry(
                    self._process_group.rank, result_index, "digest", _compute_frame_digest(frame)
                )

    def _read_frame(self, result_index: int) -> Tensor:
        return self._recording.frame(self._frame_indices[result_index])

    def _read_frame_to_device(self, result_index: int) -> Tensor:
        return self._read_frame(result_index).to(self._process_group.device)

    def _mark_frame_invalid(self, result_index: int, error: BadFrameError) -> None:
        self._writer.write_invalid_frame(result_index)
        message = str(error)
        if isinstance(error, DivergedError | UnexplainedFrameError):  # these name no frame index
            message = f"frame {self._frame_indices[result_index]}: {message}"
        rank = self._process_group.rank
        self._partial_result.append_journal_entry(rank, result_index, "bad", message)


def _get_frame_indices(recording: Recording, settings: dict[str, Any]) -> Sequence[int]:
    return settings["frames"] or range(recording.n_frames)


def _has_variance(plan: Plan, settings: dict[str, Any]) -> bool:
    return settings["samples"] >= plan.implementation.min_variance_sample_count


def _compute_frame_digest(frame: Tensor) -> str:
    return hashlib.sha256(frame.contiguous().numpy().data).hexdigest()


def _build_map_grids(plan: Plan, settings: dict[str, Any]) -> dict[str, ImageGrid]:
    """Return the grid of each image-domain map that the result stores, by the map's name."""
    has_variance = _has_variance(plan, settings)
    deviation_grid = build_deviation_grid(plan.multistatic) if has_variance else None
    grids = {"velocity": plan.velocity_grid, "deviation": deviation_grid}
    return {name: grid for name, grid in grids.items() if grid}


def _preallocate_result(
    recording: Recording, plan: Plan, settings: dict[str, Any], copy_count: int, path: Path
) -> None:
    """Create the empty result file at `path`, if the disk has space for `copy_count` copies."""
    has_variance = _has_variance(plan, settings)
    frame_indices = _get_frame_indices(recording, settings)
    grids = _build_map_grids(plan, settings)

    value_bytes = plan.multistatic.dtype.itemsize + (_FLOAT32_BYTES if has_variance else 0)
    frame_bytes = value_bytes * math.prod(plan.multistatic.frame_shape)
    frame_bytes += _FLOAT32_BYTES * sum(grid.inside.numel() for grid in grids.values())
    metadata_bytes = 2**20 + 2**16 * len(frame_indices)  # the scan, calibrations and velocities
    file_bytes = len(frame_indices) * frame_bytes + metadata_bytes
    free_bytes = shutil.disk_usage(path.parent).free
    if file_bytes * copy_count > free_bytes:
        raise InputError(
            f"the output needs {file_bytes * copy_count / 1e9:.3g} GB, "
            f"but {free_bytes / 1e9:.3g} is free"
        )
    # HDF5 crashes at a file size limit, whereas `truncate` raises OSError.
    with path.open("wb") as file:
        file.truncate(file_bytes)
    preallocate_result_file(
        path,
        recording,
        frame_indices,
        settings,
        estimate_names=plan.implementation.estimate_names,
        has_variance=has_variance,
        has_calibration=plan.method in WAVE_METHODS,
        grids=grids,
    )


def _commit_result(result_path: Path, output_path: Path, force: bool) -> None:
    """Move the finished zea file to `output_path`, converting it if the suffix requires that."""
    convert_result = CONVERTERS_BY_SUFFIX.get(output_path.suffix.lower())
    if convert_result is None:
        commit_file(result_path, output_path, force)
        return
    with (
        open_recording(result_path) as result,
        h5py.File(result_path) as file,
        write_atomically(output_path, force) as converted_path,
    ):
        convert_result(converted_path, result, file[RESULT_GROUP])
    result_path.unlink()
