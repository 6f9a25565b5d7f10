"""The command's entry point. It imports nothing until Ctrl-C is taken care of."""

import os
import signal
import sys
from types import FrameType


def _interrupt(_number: int, frame: FrameType | None) -> None:
    """Handle Ctrl-C: exit at once during an import, and raise KeyboardInterrupt at any other time.

    A library that is interrupted while it loads prints a traceback, or fails in some other way.
    """
    while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        raise KeyboardInterrupt
    os.write(2, b"patchstudy: Interrupted while starting. Run the same command again.\n")
    os._exit(130)


def main() -> None:
    """Take over Ctrl-C, and then run the command."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    try:
        from . import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
