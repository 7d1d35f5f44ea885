"""Putting off Ctrl-C and SIGTERM until a run has been saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from anysize.cluster.group import Stopped
from anysize.progress import say


class Signals(list[int]):
    """The first signal, once it has come."""

    may_interrupt = False

    def check(self) -> None:
        if self:
            raise Stopped(self[0])

    @contextmanager
    def interrupting(self) -> Iterator[None]:
        """Around work that changes no state and may take longer than a scheduler waits: a signal breaks it off."""
        self.may_interrupt = True
        try:
            self.check()
            yield
        finally:
            self.may_interrupt = False


@contextmanager
def deferred_signals() -> Iterator[Signals]:
    """A signal is noted, and raised as `Stopped` by `check` or when the block ends. A second Ctrl-C acts at once."""
    received = Signals()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in numbers}
    previous = {number: handler for number, handler in previous.items() if handler not in (signal.SIG_IGN, None)}

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT:  # SIGTERM often comes twice, from a scheduler and from a launcher
            signal.signal(number, previous[signal.SIGINT])
        if not received:
            received.append(number)
            if received.may_interrupt:
                received.check()

    for number in previous:
        signal.signal(number, note)
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    received.check()


@contextmanager
def delivered_signals() -> Iterator[None]:
    """Around all of a run, so that a signal which was put off acts once everything has been let go."""
    try:
        yield
        return
    except Stopped as stop:
        number = stop.number
    say("Stopped and saved. Continue with the same command and --resume.")
    if number is not None:
        signal.raise_signal(number)
    raise KeyboardInterrupt
