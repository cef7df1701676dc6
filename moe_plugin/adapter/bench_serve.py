"""`vllm bench serve` in this process, because importing it takes longer than a load does."""

from collections.abc import Sequence
from typing import Any

from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser


def bench_serve(arguments: Sequence[str]) -> dict[str, Any]:
    parser = FlexibleArgumentParser()
    serve.add_cli_args(parser)
    return serve.main(parser.parse_args(arguments))
