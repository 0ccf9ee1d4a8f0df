"""Becomes the `braid` command, which lies beside its plugins in this package."""

import os
import signal
import sys

from . import _FOLDER


def main() -> None:
    # Python ignores these, and a job that the command starts would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(_FOLDER / "bin" / "braid", ["braid", *sys.argv[1:]])


if __name__ == "__main__":
    main()
