"""lm_eval's own `gsm8k` task and `local-completions` client, against one server."""

import logging
from importlib.resources import files
from typing import Any

import aiohttp
import datasets
import lm_eval
import requests
import yaml
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.tasks import TaskManager

from ..endpoint import Endpoint
from ..errors import EvalError
from .problems import SHOTS, Problems

# It would tell the user how to pass options to our `custom_dataset`.
logging.getLogger("lm_eval.api.task").setLevel(logging.ERROR)


class StrictCompletions(LocalCompletionsAPI):
    """lm_eval would score an aborted or null completion as a wrong answer."""

    @staticmethod
    def parse_generations(outputs: Any, **kwargs: Any) -> list[str]:
        match outputs:
            case {"choices": [{"text": str(text), "finish_reason": "stop" | "length"}]}:
                return [text]
        raise EvalError(f"a request did not finish, so there is no score: {str(outputs)[:500]}")


def solve(
    endpoint: Endpoint, problems: Problems, *, concurrency: int, max_tokens: int, timeout: int
) -> list[dict[str, Any]]:
    """For each problem, the reply and whether it is right under each of the task's filters."""
    client = StrictCompletions(
        base_url=f"{endpoint.url}/v1/completions",
        model=endpoint.model["id"],
        header={"Accept": "application/json"} | endpoint.headers,  # never $OPENAI_API_KEY
        tokenizer_backend=None,  # so a prompt that is too long is an error, not cut short
        num_concurrent=concurrency,
        max_gen_toks=max_tokens,
        timeout=timeout,
    )
    try:
        results = lm_eval.simple_evaluate(
            client,
            tasks=[_task(problems)],
            task_manager=TaskManager(include_defaults=False),
            torch_random_seed=None,
        )
    except (aiohttp.ClientError, requests.RequestException, TimeoutError) as error:
        # Not the error's `repr`, which shows the API key.
        reason = f"{type(error).__name__}: {error}"
        raise EvalError(f"a request failed, so there is no score: {reason}") from error
    answers: list[dict[str, Any]] = [{} for _ in problems.test]
    for sample in results["samples"]["gsm8k"]:
        answers[sample["doc_id"]] |= {
            "reply": sample["resps"][0][0],
            sample["filter"]: bool(sample["exact_match"]),
        }
    return answers


def _task(problems: Problems) -> dict[str, Any]:
    task = yaml.safe_load(files("lm_eval").joinpath("tasks/gsm8k/gsm8k.yaml").read_bytes())
    splits = datasets.DatasetDict(
        train=datasets.Dataset.from_list(problems.train),
        test=datasets.Dataset.from_list(problems.test),
    )
    return task | {"num_fewshot": SHOTS, "custom_dataset": lambda **_: splits}
