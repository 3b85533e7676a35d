"""Reliable termination of a command on SIGINT (Ctrl-C) or SIGTERM."""

import _thread
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Timer

_EXIT_CODE = 130
_RETRY_DELAY_S = 0.05  # long enough to return from the callback that discarded the interrupt


@contextmanager
def handle_interrupts() -> Iterator[None]:
    """Unwind the block on SIGINT or SIGTERM, and then exit with code 130 and no traceback.

    Python discards an exception raised in a finaliser or in a callback from C, and LLVM runs such
    callbacks while a kernel compiles. The command would then continue, or fail because the callback
    did not finish. A discarded interrupt is therefore delivered again after a delay.
    """
    was_interrupted = False
    retry_timers: list[Timer] = []
    previous_hook = sys.unraisablehook

    def handle_signal(*_: object) -> None:
        nonlocal was_interrupted
        was_interrupted = True
        if retry_timers and sys.exception():  # cleanup may already be in progress
            schedule_retry()
        else:
            raise KeyboardInterrupt

    def schedule_retry() -> None:
        timer = Timer(_RETRY_DELAY_S, _thread.interrupt_main, [signal.SIGTERM])
        retry_timers.append(timer)
        timer.start()

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            schedule_retry()
        else:
            previous_hook(unraisable)

    previous_handlers = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)
    }
    signal.signal(signal.SIGTERM, handle_signal)
    if previous_handlers[signal.SIGINT] != signal.SIG_IGN:  # a background job ignores SIGINT
        signal.signal(signal.SIGINT, handle_signal)
    sys.unraisablehook = handle_unraisable
    try:
        yield
    except BaseException:
        if was_interrupted:
            sys.exit(_EXIT_CODE)
        raise
    finally:
        for timer in retry_timers:
            timer.cancel()
            timer.join()
        sys.unraisablehook = previous_hook
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
