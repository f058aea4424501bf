"""The child process of a `SubprocessPool`: reads pickled calls from stdin, and replies on stdout."""

import os
import pickle
import sys

from qcflow.cluster.processes.watchdog import enable_watchdog


def main() -> None:
    enable_watchdog()
    reply_pipe = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # Redirect stdout to stderr, so that a library's output cannot corrupt a reply.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function = pickle.load(sys.stdin.buffer)
        try:
            reply = True, function()
        except Exception as error:
            reply = False, error
        pickle.dump(reply, reply_pipe)
        reply_pipe.flush()
    os._exit(0)  # a normal exit would join any thread that a failed calculation left running


if __name__ == "__main__":
    main()
