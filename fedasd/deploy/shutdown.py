"""Shutdown of a service on SIGTERM or SIGINT, without raising from the signal handler.

Python discards an exception that a handler raises inside a weakref callback or a finalizer, and
any `except` clause can catch it. So the handler runs the registered cleanups and ends the process.
A service's stored state survives SIGKILL at any point, so nothing else needs to be unwound.
"""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

CLEANUP_TIMEOUT_SECONDS = 8.0  # below the 10 s after which `docker stop` sends SIGKILL
EXIT_STATUSES = {signal.SIGTERM: 0, signal.SIGINT: 130}
_cleanups: list[Callable[[], None]] = []


def install_shutdown_handlers() -> None:
    """End the process on SIGTERM and SIGINT, unless its parent set the signal to be ignored."""
    for signal_number in EXIT_STATUSES:
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, _exit_process)


@contextmanager
def register_cleanup(cleanup: Callable[[], None]) -> Iterator[None]:
    """Call `cleanup` when the block ends, or at a shutdown inside it. It must be idempotent."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        try:
            cleanup()
        finally:
            _cleanups.remove(cleanup)


def _exit_process(signal_number: int, frame: FrameType | None) -> None:
    try:
        # The interrupted code may hold a lock that a cleanup needs, hence the thread and timeout.
        thread = threading.Thread(target=_run_cleanups, daemon=True)
        thread.start()
        thread.join(CLEANUP_TIMEOUT_SECONDS)
    finally:
        os._exit(EXIT_STATUSES[signal.Signals(signal_number)])


def _run_cleanups() -> None:
    """Call every cleanup, the latest first, even if one raises."""
    with ExitStack() as stack:
        for cleanup in _cleanups:
            stack.callback(cleanup)
