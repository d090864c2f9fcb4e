"""The entry point of the `twocoins` command."""

import os
import sys

from .cli import cli


def main() -> None:
    # A pipe on Windows is not UTF-8 by default, and printing ε would raise UnicodeEncodeError.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        cli(prog_name="twocoins")
    except BrokenPipeError:
        # Redirect stdout, or the flush at exit would raise the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)


if __name__ == "__main__":
    main()
