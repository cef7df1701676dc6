"""`python -m evals.speed`. The process is set up before anything imports Triton."""

import signal
import sys

from . import bootstrap

if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stops the worker, keeps results
    bootstrap.prepare(compiles_only="inspect" in sys.argv)

    from .cli import main

    raise SystemExit(main())
