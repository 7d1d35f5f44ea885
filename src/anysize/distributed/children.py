"""Starting Python processes that run one function of anysize, and end with their parent."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def start_child(main: Callable[[], None], threads: int, **options: Any) -> subprocess.Popen[bytes]:
    """Call a module-level function in a new process, whose standard input is a pipe. `options` are `Popen`'s.

    `multiprocessing` would import the caller's script again, which needs a main guard and fails in a notebook.
    """
    # Ctrl-C reaches the children too, but it is their parent that ends them.
    program = "import signal; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    program += f"from {main.__module__} import {main.__name__} as main; main()"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    environment |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
    return subprocess.Popen([sys.executable, "-P", "-c", program], stdin=subprocess.PIPE, env=environment, **options)
