"""Postponing Ctrl-C and SIGTERM until the run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from anysize.progress import say


class Stopped(KeyboardInterrupt):
    """A rank received a signal. `number` is that signal, or None if another rank received it."""

    def __init__(self, number: int | None) -> None:
        super().__init__()
        self.number = number


class SignalGuard:
    """Records the first SIGINT or SIGTERM in `received` while it is entered. A second Ctrl-C acts at once.

    Only the guard of the main process raises `Stopped`. The other ranks must live until that one has saved the run.
    """

    def __init__(self, *, is_main: bool) -> None:
        self.received: int | None = None
        self._is_main = is_main
        self._is_interruptible = False
        self._previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if handler not in (signal.SIG_IGN, None):
                    self._previous_handlers[number] = handler

    def __enter__(self) -> None:
        for number in self._previous_handlers:
            signal.signal(number, self._record)

    def __exit__(self, error_type: object, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if error_type is None:
            self._raise_if_received()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Let a signal interrupt work that changes no state and may outlast a scheduler's grace period."""
        self._is_interruptible = True
        try:
            self._raise_if_received()
            yield
        finally:
            self._is_interruptible = False

    def _raise_if_received(self) -> None:
        if self._is_main and self.received is not None:
            raise Stopped(self.received)

    def _record(self, number: int, _: FrameType | None) -> None:
        # SIGTERM stays postponed, because it often comes twice: from a scheduler and from a launcher.
        if number == signal.SIGINT:
            signal.signal(number, self._previous_handlers[signal.SIGINT])
        if self.received is None:
            self.received = number
            if self._is_interruptible:
                self._raise_if_received()


@contextmanager
def deliver_postponed_signal() -> Iterator[None]:
    """Raise the signal that stopped a run again, once the block has released its locks and processes."""
    try:
        yield
        return
    except Stopped as stop:
        number = stop.number
    say("Stopped and saved. Continue with the same command and --resume.")
    if number is not None:
        signal.raise_signal(number)
    raise KeyboardInterrupt
