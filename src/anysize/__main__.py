"""The process of the `anysize` command, and of `python -m anysize`."""

import atexit
import gc
import os
import sys

_YOUNG_COLLECTIONS_PER_FULL = 200
"""Python's default is 10, but once torch is imported a full garbage collection takes a third of a second."""
_SPINS_BEFORE_SLEEP = "10000"
"""How long a thread of GNU OpenMP waits actively for the others. With its default of 300,000, a thread that has lost
its core to another program makes all the others spin, and training on a busy machine is several times slower."""


def run() -> None:
    """Run the command line, and end without freeing each of torch's objects, which takes up to a second."""
    status = None

    # This is registered first, so it runs after the exit handlers of all libraries.
    @atexit.register
    def end_at_once() -> None:
        if isinstance(status, int):
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status)

    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS_BEFORE_SLEEP)
    gc.set_threshold(*gc.get_threshold()[:2], _YOUNG_COLLECTIONS_PER_FULL)
    from anysize.cli import main

    try:
        main()
    except SystemExit as ending:
        status = ending.code
        raise


if __name__ == "__main__":
    run()
