"""The command's entry point. It imports no library until Ctrl-C is taken care of."""

import os
import signal
import sys
from types import FrameType

from .errors import is_stopping


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Handle Ctrl-C or SIGTERM: exit at once during an import, and raise KeyboardInterrupt at any other time.

    A library that is interrupted while it loads prints a traceback, or fails in some other way.
    """
    if number == signal.SIGTERM and is_stopping():  # Slurm sends one, and torchrun passes on another
        return
    while frame and "importlib._bootstrap" not in frame.f_code.co_filename:
        frame = frame.f_back
    if frame is None:
        raise KeyboardInterrupt
    os.write(2, b"patchstudy: Interrupted while starting. Run the same command again.\n")
    os._exit(130)


def main() -> None:
    """Take over Ctrl-C and SIGTERM, and then run the command."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    try:
        from . import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is ending anyway


if __name__ == "__main__":
    main()
