"""Holding Ctrl-C back until it is safe to act on."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def deferred_interrupt(patient: bool = False) -> Iterator[Callable[[], bool]]:
    """Deliver an interrupt when the block ends. Unless `patient`, a second one comes at once.

    It gives a function that says whether an interrupt is waiting.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield lambda: False
        return
    waiting = False

    def hold(number: int, frame: Any) -> None:
        nonlocal waiting
        if waiting and not patient:
            waiting = False
            handler(number, frame)
        else:
            waiting = True

    signal.signal(signal.SIGINT, hold)
    try:
        yield lambda: waiting
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(signal.SIGINT, None)
