"""A signal stops a command even where Python discards exceptions: in callbacks and finalisers."""

import ctypes
import signal
import sys
import time

import pytest

from dbrefocus.cli.interrupts import handle_interrupts


def raise_signal_in_callback():
    ctypes.CFUNCTYPE(None)(lambda: signal.raise_signal(signal.SIGTERM))()


def raise_signal_in_finaliser():
    type("Finalised", (), {"__del__": lambda _: signal.raise_signal(signal.SIGTERM)})()


def raise_signal_in_callback_then_fail():
    raise_signal_in_callback()
    raise RuntimeError("no compiled object yet")


@pytest.mark.parametrize(
    "send_signal",
    [raise_signal_in_callback, raise_signal_in_finaliser, raise_signal_in_callback_then_fail],
)
def test_signal_stops_command_and_cleanup_completes(send_signal, capfd):
    events = []

    def sleep_in_steps(step_count):
        for _ in range(step_count):
            time.sleep(0.01)

    def run_command():
        try:
            send_signal()
            sleep_in_steps(1000)
            events.append("continued")
        finally:
            sleep_in_steps(20)
            events.append("cleaned up")

    with pytest.raises(SystemExit) as exit_info, handle_interrupts():
        run_command()
    assert exit_info.value.code == 130
    assert events == ["cleaned up"]
    assert capfd.readouterr().err == ""


def test_other_errors_propagate_and_handlers_are_restored():
    def get_handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM), sys.unraisablehook

    expected = get_handlers()
    with pytest.raises(ZeroDivisionError), handle_interrupts():
        divmod(1, 0)
    assert get_handlers() == expected
