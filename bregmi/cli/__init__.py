"""The command line: `bregmi demo`, `bregmi design` and `bregmi apply`."""

import importlib
import sys
from collections.abc import Sequence

from bregmi.cli.arguments import parser, refuse_unused

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A mistake gets one line on standard error and the exit status 2."""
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
        return 130
    return 0
