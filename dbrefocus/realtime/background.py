"""Background tasks, such as calibrations, that run while a stream of frames continues."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from typing import ClassVar

import torch

from dbrefocus.engine.runtime.progress import ProgressCallback


class BackgroundTask[Result]:
    """Starts `task` at once on a new thread and, if `device` is a GPU, on a new CUDA stream.

    `task` takes a progress callback, which raises `CancelledError` after `cancel`.
    """

    #: The cancellation event of each running task in this process.
    _running_task_events: ClassVar[set[threading.Event]] = set()

    @classmethod
    def count_running_tasks(cls) -> int:
        """Return the number of tasks that compete with frames for this process's cores."""
        return len(cls._running_task_events)

    def __init__(self, task: Callable[[ProgressCallback], Result], device: torch.device) -> None:
        cancellation_event = threading.Event()
        self._cancellation_event = cancellation_event
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if stream:
            stream.wait_stream(torch.cuda.current_stream(device))

        def check_cancellation(completed_fraction: float) -> None:
            if cancellation_event.is_set():
                raise CancelledError

        def run_task() -> Result:
            try:
                with torch.cuda.stream(stream):
                    return task(check_cancellation)
            finally:
                if stream:
                    stream.synchronize()
                BackgroundTask._running_task_events.discard(cancellation_event)

        self._running_task_events.add(cancellation_event)
        executor = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dbrefocus-calibration")
        self._future = executor.submit(run_task)
        executor.shutdown(wait=False)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Wait up to `timeout_s` seconds, and return whether the task has ended."""
        return bool(wait([self._future], timeout_s).done)

    def get_result(self) -> Result:
        """Wait for the task, and return its result or raise its exception."""
        return self._future.result()

    def cancel(self) -> None:
        """Make the task stop at its next progress report. This does not wait."""
        self._cancellation_event.set()
