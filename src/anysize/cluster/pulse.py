"""A thread in each process of a job, through which all learn that one has failed, died or gone silent."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F

from anysize.cluster.messages import as_message, decode
from anysize.errors import InputError

if TYPE_CHECKING:
    from lightning_fabric.plugins.collectives import TorchCollective

SILENCE = timedelta(minutes=5)
"""After this long without a beat, as when a machine has lost power, a process counts as dead."""
_SECONDS_BETWEEN_BEATS = 0.25

News = InputError | str | None
"""Why a job ends: bad input, the traceback of a bug, or None because it is done."""

LOST = InputError(
    "another process of this job has ended or stopped answering",
    "It may have run out of memory. Training and prediction continue with --resume.",
)


class Pulse:
    """`link` is used by nothing else. `on_trouble` is called in the thread when the job cannot go on."""

    def __init__(self, link: TorchCollective, on_trouble: Callable[[InputError | str], None]) -> None:
        self._link, self._on_trouble = link, on_trouble
        self._own: News = None
        self._ending, self._over = threading.Event(), threading.Event()
        self.trouble: News = None
        self.signalled = False
        """Set it to tell the others that this process got a signal. It becomes true when any has."""
        threading.Thread(target=self._run, name="anysize pulse", daemon=True).start()

    def end(self, news: News = None) -> None:
        """Tell the others why this process leaves, unless one of them has left first."""
        self._own = news
        self._ending.set()
        self._over.wait()

    def _run(self) -> None:
        try:
            while (news := self._beat()) is None:
                pass
            self.trouble = next(filter(None, news), None)
        except RuntimeError:
            self.trouble = LOST
        finally:
            self._over.set()
        if self.trouble is not None:
            self._on_trouble(self.trouble)

    def _beat(self) -> list[News] | None:
        """Everybody's news, once anybody has some."""
        ending = self._ending.wait(_SECONDS_BETWEEN_BEATS)
        own = as_message(self._own if ending else None)
        any_ending, signalled, length = self._link.all_reduce(torch.tensor([ending, self.signalled, len(own)]), "max")
        if signalled:
            self.signalled = True
        if not any_ending:
            return None
        padded = F.pad(own, (0, int(length) - len(own)))
        messages = self._link.all_gather([torch.empty_like(padded) for _ in range(self._link.world_size)], padded)
        return [decode(message.numpy()) for message in messages]
