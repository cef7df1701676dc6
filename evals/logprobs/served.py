"""One server's logprobs, in prefill and in decode, which run different kernels."""

from collections.abc import Sequence
from typing import Any, TypedDict

from ..endpoint import Endpoint
from ..errors import EvalError

CONTEXT_TOKENS = 8
DECODE_TOKENS = 32


class Served(TypedDict):
    model: str  # the path or hub name
    tokens: list[list[int]]  # of each text
    prefill: list[float]  # of every token of the texts but their first
    decode: list[float]  # of tokens that the server sampled itself
    rescored: list[float]  # of the same tokens, sent back as a prompt


def collect(endpoint: Endpoint, texts: Sequence[str], timeout: int) -> Served:
    def complete(prompts: Sequence[Any], **options: Any) -> list[dict[str, Any]]:
        body = {"model": endpoint.model["id"], "prompt": prompts, "return_token_ids": True}
        choices = endpoint.call("/v1/completions", body | options, timeout)["choices"]
        endings = [choice["finish_reason"] for choice in choices]
        if endings != ["length"] * len(prompts):
            raise EvalError(f"requests to {endpoint.url} did not finish: {endings}")
        return sorted(choices, key=lambda choice: choice["index"])

    scoring = {"max_tokens": 1, "prompt_logprobs": 0, "temperature": 0, "ignore_eos": True}
    scored = complete(texts, **scoring)
    tokens = [choice["prompt_token_ids"] for choice in scored]
    # Sampled, because a greedy token's logprob is near 0 and hardly moves.
    sampling = {"max_tokens": DECODE_TOKENS, "logprobs": 0, "temperature": 1, "seed": 0}
    sampled = complete([ids[:CONTEXT_TOKENS] for ids in tokens], **sampling, ignore_eos=True)
    rescored = complete([one["prompt_token_ids"] + one["token_ids"] for one in sampled], **scoring)
    return Served(
        model=endpoint.model.get("root") or endpoint.model["id"],
        tokens=tokens,
        prefill=[value for one in scored for value in _prompt_logprobs(one)],
        decode=[value for one in sampled for value in one["logprobs"]["token_logprobs"]],
        rescored=[value for one in rescored for value in _prompt_logprobs(one)[-DECODE_TOKENS:]],
    )


def _prompt_logprobs(choice: dict[str, Any]) -> list[float]:
    rows = zip(choice["prompt_logprobs"][1:], choice["prompt_token_ids"][1:], strict=True)
    return [row[str(token)]["logprob"] for row, token in rows]
