"""The leader of the workers' process group, which cleans up if the controller is killed.

It runs as a script, with the scratch directory as its argument. The controller holds the write end of
standard input, which the kernel closes however the controller exits.
"""

import os
import shutil
import signal
import sys
import time


def main(scratch_directory: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.stdin.read()
    os.killpg(0, signal.SIGTERM)
    time.sleep(0.2)  # a terminating worker may still be creating a file
    shutil.rmtree(scratch_directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(sys.argv[1])
