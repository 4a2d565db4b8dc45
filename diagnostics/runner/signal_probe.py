"""A helper in the program's process group: `python signal_probe.py PID`, with signals blocked.

For each signal number on stdin, it writes whether that signal is pending for it. If so, the whole
process group received the signal, as with Ctrl-C, and the supervisor must not forward it to the
program. If the supervisor is killed, this process kills the program `PID`, which would otherwise
keep running unsupervised.
"""

# Most runs send no signal, and then this process needs none of these modules.
__lazy_modules__ = ["contextlib", "os", "signal"]

import contextlib
import os
import signal
import sys
import time

_DELIVERY_DELAY_SECONDS = 0.02

if __name__ == "__main__":
    try:
        while request := sys.stdin.buffer.read(1):
            time.sleep(_DELIVERY_DELAY_SECONDS)
            is_pending = request[0] in signal.sigpending()
            if is_pending:
                signal.sigwait([request[0]])
            os.write(1, bytes([is_pending]))
    except OSError:
        pass
    with contextlib.suppress(OSError):
        os.kill(int(sys.argv[1]), signal.SIGKILL)
