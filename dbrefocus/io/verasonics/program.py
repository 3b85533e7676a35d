"""The control flow of a Verasonics `Event` list: the order and repetition of its events."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from dbrefocus.errors import InputError
from dbrefocus.io.verasonics.structs import Struct

#: Bounds the work on a malformed program. Counted loops take at most three iterations each.
_MAX_STEP_COUNT = 1_000_000
_MAX_CALL_DEPTH = 64


class EventStep(NamedTuple):
    """`repeat_count` executions of an event that transmits or receives."""

    event: Struct
    repeat_count: int
    time_s: float  # since the first event; NaN after an event without `timeToNextAcq`
    interval_s: float  # to the next event that transmits or receives


def trace_events(workspace: Struct) -> Iterator[list[EventStep]]:
    """Yield the steps of each routine, beginning with the one at `startEvent`.

    A routine ends at `stop`, or where it would repeat itself. The first event that none has
    reached begins the next one, since a script's controls can start anywhere.
    """
    interpreter = _EventInterpreter(
        workspace.get_structs("Event"), workspace.get_structs("SeqControl")
    )
    parameters = workspace.get_struct("Resource").get_struct("Parameters")
    yield interpreter.run_routine(interpreter.get_event_index(parameters, "startEvent"))
    for index in range(len(interpreter.events)):
        if index not in interpreter.reached_indices:
            yield interpreter.run_routine(index)


class _EventInterpreter:
    """Executes the `SeqControl` commands of an `Event` list."""

    def __init__(self, events: list[Struct], controls: list[Struct]) -> None:
        self.events = events
        self._controls = controls
        self.reached_indices: set[int] = set()
        self._visited_states: set[object] = set()
        self._time_s = 0.0

    def get_event_index(self, struct: Struct, key: str) -> int:
        """Return the 0-based index of the event that field `key` of `struct` refers to."""
        number = int(struct.get_scalar(key, 1))
        if not 1 <= number <= len(self.events):
            raise InputError(f"{struct.name}.{key} is {number}, but Event has {len(self.events)}")
        return number - 1

    def run_routine(self, index: int) -> list[EventStep]:
        """Execute from Event(index + 1), and return the steps.

        All but the last iteration of a counted loop collapse into one, with a `repeat_count`.
        The last runs alone, so that the rows which the loop overwrites hold one iteration.
        """
        steps: list[EventStep] = []
        counters: dict[str, int] = {}
        repeats_by_loop: dict[int, int] = {}
        return_indices: list[int] = []
        while index < len(self.events):
            nonzero_counters = tuple(sorted(item for item in counters.items() if item[1]))
            state = index, nonzero_counters, tuple(return_indices), tuple(repeats_by_loop)
            if state in self._visited_states:
                break
            self._visited_states.add(state)
            self.reached_indices.add(index)
            event = self.events[index]
            if len(self._visited_states) > _MAX_STEP_COUNT or len(return_indices) > _MAX_CALL_DEPTH:
                raise InputError(f"the loops or calls through {event.name} do not terminate")
            controls = self._get_controls(event)
            if event.get_scalar("tx", 0) or event.get_scalar("rcv", 0):
                repeat_count = math.prod(repeats_by_loop.values())
                interval_s = _get_interval_s(controls)
                steps.append(EventStep(event, repeat_count, self._time_s, interval_s))
                self._time_s += repeat_count * interval_s

            next_index = index + 1
            for control in controls:
                counter = control.get_string("condition", "counter1")
                match control.get_string("command", ""):
                    case "loopCnt":
                        counters[counter] = max(int(control.get_scalar("argument")), 0)
                    case "loopTst":
                        target_index = self.get_event_index(control, "argument")
                        # The body of a loop of zero iterations is not a separate routine.
                        self.reached_indices.update(range(target_index, index))
                        repeats_by_loop.pop(index, None)
                        remaining_count = counters.get(counter, 0)
                        if remaining_count:
                            if target_index <= index:
                                repeats_by_loop[index] = max(remaining_count - 1, 1)
                            counters[counter] -= repeats_by_loop.get(index, 1)
                            next_index = target_index
                    case "jump":
                        next_index = self.get_event_index(control, "argument")
                    case "call":
                        return_indices.append(index + 1)
                        next_index = self.get_event_index(control, "argument")
                    case "rtn":
                        next_index = return_indices.pop() if return_indices else len(self.events)
                    case "stop":
                        next_index = len(self.events)
            index = next_index
        return steps

    def _get_controls(self, event: Struct) -> list[Struct]:
        numbers = event.get_array("seqControl").ravel() if event.has_field("seqControl") else ()
        return [
            self._controls[int(number) - 1]
            for number in numbers
            if 1 <= number <= len(self._controls)
        ]


def _get_interval_s(controls: list[Struct]) -> float:
    for control in controls:
        if control.get_string("command", "") == "timeToNextAcq":
            return 1e-6 * control.get_scalar("argument")
    return math.nan
