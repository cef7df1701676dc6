"""Score a model on GSM8K with the plugin off and on, and fail on a significant drop."""

import argparse
import functools
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from moe_plugin.commands.tune import positive

from ..command import exit_code, make_parser, make_sides, parse
from ..fingerprint import digest
from ..halves import measure_half
from .problems import SHOTS, load_problems
from .report import pair, passes, report


def main(words: Sequence[str] | None = None) -> int:
    parser = make_parser("gsm8k", __doc__)
    add = parser.add_argument_group("problems").add_argument
    add("--data", type=Path, metavar="DIR", help="train.jsonl and test.jsonl (default: the hub)")
    add("--limit", type=positive, metavar="N", help="only the first N problems")
    add("--concurrency", type=positive, default=64, metavar="N", help="default: %(default)s")
    add("--max-tokens", type=positive, default=256, metavar="N", help="default: %(default)s")
    options = parse(parser, words)
    return exit_code(lambda: _compare(options))


def _compare(options: argparse.Namespace) -> bool | None:
    problems = load_problems(options.data, options.limit)
    sides = make_sides(options)

    from .harness import solve  # slow to import, so after the input is checked

    limits = {"concurrency": options.concurrency, "max_tokens": options.max_tokens}
    work = limits | {"problems": digest(problems), "shots": SHOTS, "lm_eval": version("lm_eval")}
    measure = functools.partial(solve, problems=problems, timeout=options.timeout, **limits)
    off, on = (measure_half(side, work, measure, options.output, options.fresh) for side in sides)
    print(report(off, on))
    return passes(pair(off, on))


if __name__ == "__main__":
    raise SystemExit(main())
