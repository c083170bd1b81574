"""The command line: `bregmi demo`, `bregmi design` and `bregmi apply`."""

import atexit
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from bregmi.cli.arguments import parser, refuse_unused

__all__ = ["main"]

_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A mistake gets one line on standard error and the exit status 2.

    Without `argv` this is the whole program, and an interrupt ends the process at once.
    """
    if argv is not None or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return _run(argv)
    # An exception could be dropped or changed by an import, or crash JAX's threads at exit.
    signal.signal(signal.SIGINT, lambda *_: os._exit(_INTERRUPTED))
    try:
        return _run(argv)
    finally:
        # The outcome is settled. A caller that goes on gets its interrupts back.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        atexit.register(signal.signal, signal.SIGINT, signal.SIG_IGN)


def _run(argv: Sequence[str] | None) -> int:
    try:
        options = parser().parse_args(argv)
        refuse_unused(options)
        # Each command's module brings scikit-learn, which --help should not wait for.
        importlib.import_module(f"bregmi.cli.{options.command}").run(options)
    except BrokenPipeError:
        return 1
    except (MemoryError, OSError, ValueError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[union-attr]
        print("bregmi: error:", *(message or "out of memory").split(), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
