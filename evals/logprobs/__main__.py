"""Compare per-token logprobs with the plugin on and off, and with transformers'."""

import argparse
import functools
import math
from collections.abc import Sequence

from ..command import exit_code, make_parser, make_sides, parse
from ..errors import EvalError
from ..fingerprint import digest, revision_in
from ..halves import measure_half
from ..output import say
from .served import CONTEXT_TOKENS, DECODE_TOKENS, Served, collect
from .texts import TEXTS
from .verdict import TOLERANCE, compare, report


def main(words: Sequence[str] | None = None) -> int:
    parser = make_parser("logprobs", __doc__)
    add = parser.add_argument_group("verdict").add_argument
    add(
        "--tolerance",
        type=float,
        default=TOLERANCE,
        metavar="NATS",
        help="the largest mean difference between on and off (default: %(default)s)",
    )
    add(
        "--transformers",
        choices=("auto", "yes", "no"),
        default="auto",
        help="auto: if it can run the model here. yes: it is an error if it cannot",
    )
    add(
        "--reference",
        metavar="MODEL",
        help="what transformers runs, such as a quantized model's original (default: the model)",
    )
    options = parse(parser, words)
    if not 0 <= options.tolerance < math.inf:
        parser.error("--tolerance must be a number, 0 or more")
    return exit_code(lambda: _compare(options))


def _compare(options: argparse.Namespace) -> bool:
    work = {"texts": digest(TEXTS), "decode": [CONTEXT_TOKENS, DECODE_TOKENS]}
    measure = functools.partial(collect, texts=TEXTS, timeout=options.timeout)
    off, on = (
        measure_half(side, work, measure, options.output, options.fresh)
        for side in make_sides(options)
    )
    lines, oracle = [f"off: {off.server}", f"on:  {on.server}"], None
    if options.transformers != "no":
        try:
            oracle = _oracle(off.results, options.vllm_arguments, options.reference)
        except EvalError as reason:
            if options.transformers == "yes":
                raise
            lines.append(f"Not compared with transformers: {reason}")
    rows = compare(off.results, on.results, oracle, options.tolerance)
    print(*lines, "", report(rows), sep="\n")
    return all(row.passes for row in rows)


def _oracle(served: Served, arguments: list[str], reference: str | None) -> list[float]:
    if any(word.replace("_", "-").startswith("--hf-overrides") for word in arguments):
        raise EvalError("transformers would not see --hf-overrides")
    model, revision = (reference, None) if reference else (served["model"], revision_in(arguments))
    say(f"transformers: loading {model}")
    from .oracle import transformers_logprobs  # slow to import

    return transformers_logprobs(model, revision, served["tokens"])


if __name__ == "__main__":
    raise SystemExit(main())
