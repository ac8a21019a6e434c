"""The `shapewise` command, as the wheel ships it."""

import os
import signal
import sys

from . import _native


def main() -> int:
    # Python changes these at start-up. The command, and the children of `run`, get them back.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if hasattr(signal, "SIGXFSZ"):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    return _native.main(sys.argv, sys.executable, os.path.dirname(__file__))


if __name__ == "__main__":
    sys.exit(main())
