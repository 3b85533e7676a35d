"""CUDA graphs: capturing a function's kernels once, and replaying them with one launch.

A capture may run beside a stream of frames. It therefore never synchronises the device, empties a
cache or collects garbage, as `torch.cuda.graph` does.
"""

import inspect
import threading
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor

from dbrefocus.errors import InputError

#: Before each attempt at a capture. Another thread invalidates one by synchronising the device.
_RETRY_DELAYS_S = 0.0, 0.0, 0.01, 0.03, 0.1, 0.3
#: torch 2.11 takes generators by registration, and later releases by their count.
_HAS_RNG_STATE_COUNT = (
    "num_rng_states" in inspect.signature(torch.cuda.CUDAGraph.__new__).parameters
)


class _CaptureResources:
    """The streams and the memory pool of one live graph. A later graph reuses both.

    torch keeps a cuBLAS workspace for each stream, and a graph holds its address. From torch 2.12,
    freeing a graph frees the workspace of its stream (pytorch/pytorch#193402). torch hands its own
    streams out in rotation, so these come from CuPy.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams: list[tuple[object, torch.cuda.Stream]] = []
        #: A trivial graph. Without it, the pool's memory would be lost until `empty_cache`.
        self.pool_owner: torch.cuda.CUDAGraph | None = None

    def get_stream(self, index: int) -> torch.cuda.Stream:
        import cupy

        while len(self._streams) <= index:
            with cupy.cuda.Device(self.device.index):
                owner = cupy.cuda.Stream(non_blocking=True)
            self._streams.append(
                (owner, torch.cuda.get_stream_from_external(owner.ptr, self.device))
            )
        return self._streams[index][1]

    def capture_graph[Result](
        self, function: Callable[[], Result], generators: Sequence[torch.Generator]
    ) -> tuple[torch.cuda.CUDAGraph, Result]:
        """Make one attempt, on the current stream."""
        if self.pool_owner is None:
            pool_owner = _create_graph(())
            with _capture_into(pool_owner, torch.cuda.graph_pool_handle(), self.device):
                torch.zeros(1, device=self.device)
            self.pool_owner = pool_owner
        graph = _create_graph(generators)
        try:
            with _capture_into(graph, self.pool_owner.pool(), self.device):
                return graph, function()
        except BaseException:
            if graph not in _invalidated_graphs:
                graph.reset()
            self.pool_owner = None  # torch 2.11 rejects any further capture into this pool
            raise


_capture_lock = threading.Lock()  # torch captures one graph at a time
_active_resources: ContextVar[_CaptureResources | None] = ContextVar("resources", default=None)
_spare_resources: defaultdict[torch.device, list[_CaptureResources]] = defaultdict(list)
_live_graph_counts: Counter[torch.device] = Counter()
#: Graphs without an owner. Freeing one during a capture invalidates it (pytorch/pytorch#161037).
_retired_graphs: deque[tuple[torch.cuda.CUDAGraph, _CaptureResources]] = deque()
#: Never freed: after an invalidated capture, torch 2.11's host allocator keeps a pointer to each.
_invalidated_graphs: list[torch.cuda.CUDAGraph] = []


def _create_graph(generators: Sequence[torch.Generator]) -> torch.cuda.CUDAGraph:
    if _HAS_RNG_STATE_COUNT:  # one more for the default generator, which a user's hook may use
        return torch.cuda.CUDAGraph(num_rng_states=len(generators) + 1)
    graph = torch.cuda.CUDAGraph()
    for generator in generators:
        graph.register_generator_state(generator)
    return graph


@contextmanager
def _capture_into(
    graph: torch.cuda.CUDAGraph, pool: "torch.cuda._POOL_HANDLE", device: torch.device
) -> Iterator[None]:
    try:
        graph.capture_begin(pool, capture_error_mode="thread_local")
        yield
    finally:
        try:
            graph.capture_end()
        except RuntimeError:
            _invalidated_graphs.append(graph)
            with suppress(RuntimeError):  # raised if `capture_end` got as far as this itself
                torch._C._cuda_endAllocateToPool(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
            raise


def _capture_with_retries[Result](
    resources: _CaptureResources,
    function: Callable[[], Result],
    generators: Sequence[torch.Generator],
) -> tuple[torch.cuda.CUDAGraph, Result]:
    for delay_s in _RETRY_DELAYS_S:
        time.sleep(delay_s)
        try:
            return resources.capture_graph(function, generators)
        except torch.OutOfMemoryError as error:
            last_error: RuntimeError = error.with_traceback(None)
            torch.cuda.empty_cache()  # the allocator cannot do this during a capture
        except RuntimeError as error:
            last_error = error.with_traceback(None)
    with suppress(RuntimeError):  # only a finished capture unlocks the generators in torch 2.11
        resources.capture_graph(lambda: torch.zeros(1, device=resources.device), generators)
    if isinstance(last_error, torch.OutOfMemoryError):
        raise last_error
    raise InputError(
        f"capturing a CUDA graph failed {len(_RETRY_DELAYS_S)} times: a custom hook or kernel "
        "reads a value on the host, or another thread keeps synchronising the device; "
        "pass graphs=False"
    ) from last_error


def _free_retired_graphs() -> None:
    """Free the graphs in `_retired_graphs`, unless a capture is in progress."""
    if torch.cuda.is_current_stream_capturing() or not _capture_lock.acquire(blocking=False):
        return
    try:
        while _retired_graphs:
            graph, resources = _retired_graphs.popleft()
            graph.reset()
            _spare_resources[resources.device].append(resources)
            _live_graph_counts[resources.device] -= 1
            if not _live_graph_counts[resources.device]:  # hand the pools back to torch
                for spare in _spare_resources[resources.device]:
                    spare.pool_owner = None
    finally:
        _capture_lock.release()


def _retire_graph(graph: torch.cuda.CUDAGraph, resources: _CaptureResources) -> None:
    _retired_graphs.append((graph, resources))
    _free_retired_graphs()


class _CapturedCall[Result]:
    """A graph with its input buffers and its result. Create it while holding `_capture_lock`."""

    def __init__(
        self,
        function: Callable[..., Result],
        arguments: Sequence[Tensor],
        generators: Sequence[torch.Generator],
        device: torch.device,
    ) -> None:
        self.inputs = inputs = [argument.clone() for argument in arguments]
        spares = _spare_resources[device]
        resources = spares.pop() if spares else _CaptureResources(device)
        caller_stream, stream = torch.cuda.current_stream(), resources.get_stream(0)
        stream.wait_stream(caller_stream)
        token = _active_resources.set(resources)
        try:
            with torch.cuda.stream(stream):
                # The warm-up compiles kernels, plans transforms and builds lazy tables.
                states = [generator.get_state() for generator in generators]
                function(*(buffer.clone() for buffer in inputs))
                for generator, state in zip(generators, states, strict=True):
                    generator.set_state(state)
                self.graph, self.result = _capture_with_retries(
                    resources, lambda: function(*inputs), generators
                )
        except BaseException:
            spares.append(resources)
            raise
        finally:
            _active_resources.reset(token)
        _live_graph_counts[device] += 1
        weakref.finalize(self, _retire_graph, self.graph, resources).atexit = False
        caller_stream.wait_stream(stream)


class GraphedFunction[Result]:
    """A function of tensors. On a GPU its first call captures a graph, and every call replays it.

    The function must not read a tensor's value on the host. Its arguments are copied into the
    graph's own buffers, which keep the shapes and types of the first call. It returns the same
    object each time, and the next call overwrites that object's tensors. `generators` are all that
    it draws from; they advance with every replay. On the CPU, or if not `enabled`, the function is
    simply called.
    """

    def __init__(
        self,
        function: Callable[..., Result],
        device: torch.device,
        generators: Sequence[torch.Generator] = (),
        enabled: bool = True,
    ) -> None:
        self.uses_graph = enabled and device.type == "cuda"
        self._function, self._device, self._generators = function, device, generators
        self._captured: _CapturedCall[Result] | None = None

    def __call__(self, *arguments: Tensor) -> Result:
        if not self.uses_graph:
            return self._function(*arguments)
        with torch.cuda.device(self._device), torch.inference_mode(False), torch.no_grad():
            if not self._captured:
                with _capture_lock:
                    self._captured = _CapturedCall(
                        self._function, arguments, self._generators, self._device
                    )
                _free_retired_graphs()
            for buffer, argument in zip(self._captured.inputs, arguments, strict=True):
                buffer.copy_(argument)
            self._captured.graph.replay()
        return self._captured.result


def run_on_parallel_streams[Result](
    device: torch.device, tasks: Sequence[Callable[[], Result]]
) -> list[Result]:
    """Return the results of independent tasks, which a graph runs as parallel branches."""
    resources = _active_resources.get()
    if resources is None or torch.cuda.current_stream(device) != resources.get_stream(0):
        return [task() for task in tasks]
    trunk, *branches = (resources.get_stream(index) for index in range(max(len(tasks), 1)))
    results = []
    for branch in branches:
        branch.wait_stream(trunk)
    for stream, task in zip([trunk, *branches], tasks, strict=False):
        with torch.cuda.stream(stream):
            results.append(task())
    for branch in branches:
        trunk.wait_stream(branch)
    return results
