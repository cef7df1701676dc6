"""Progress goes to standard error, and results to standard output."""

import sys


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
