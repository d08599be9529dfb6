"""A main thread for math-verify, whose time limit is an alarm signal.

Only the main thread may set an alarm, and doing so cancels the host's own. Nothing else can stop a huge power, which
holds the interpreter's lock. So where the alarm is not free, the call is made in a child process.
"""

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

_lock = threading.Lock()
_child: subprocess.Popen[bytes] | None = None


def alarm_is_free() -> bool:
    return (
        threading.current_thread() is threading.main_thread()
        and signal.getitimer(signal.ITIMER_REAL)[0] == 0
        and signal.getsignal(signal.SIGALRM) is not None  # A handler that C code set could not be put back.
    )


def call_with_alarm(function: Callable[..., bool], *texts: str) -> bool:
    """`function(*texts)`, for a function at the top level of a module."""
    global _child
    if alarm_is_free():
        return function(*texts)
    with _lock:
        if _child is None or _child.poll() is not None:
            # Not multiprocessing, which would either fork JAX's threads or run the user's script again.
            _child = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent to handle.
            )
        assert _child.stdin and _child.stdout
        try:
            pickle.dump((function, texts), _child.stdin)
            _child.stdin.flush()
            return pickle.load(_child.stdout)
        except BaseException:
            close()  # Its late reply would be taken for the next call's.
            raise


@atexit.register
def close() -> None:
    """Ends the child process, if there is one."""
    global _child
    child = _child
    _child = None
    if child:
        with contextlib.suppress(BrokenPipeError), child:
            child.kill()


def serve() -> None:
    replies = sys.stdout.buffer
    with contextlib.suppress(EOFError, BrokenPipeError), contextlib.redirect_stdout(sys.stderr):
        while True:
            function, texts = pickle.load(sys.stdin.buffer)
            pickle.dump(function(*texts), replies)
            replies.flush()
