"""GSM8K's problems, from the hub or from two JSON Lines files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.model_config import HUB_ERRORS

from ..errors import EvalError

HUB_DATASET = ("openai/gsm8k", "main")
SHOTS = 5
FIELDS = ("question", "answer")
FINAL_ANSWER = re.compile(r"#### -?[0-9][0-9.,]*\Z")

Problem = dict[str, str]


@dataclass(frozen=True)
class Problems:
    train: list[Problem]  # the worked examples are drawn from these
    test: list[Problem]


def load_problems(folder: Path | None, limit: int | None) -> Problems:
    if folder is None:
        train, test = _from_hub()
    else:
        train = read_problems(folder / "train.jsonl", at_least=SHOTS)
        test = read_problems(folder / "test.jsonl")
    return Problems(train, test[:limit])


def read_problems(path: Path, at_least: int = 1) -> list[Problem]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise EvalError(
            f"{path}: {error.strerror}. --data is a folder with train.jsonl and test.jsonl."
        ) from error
    except UnicodeDecodeError as error:
        raise EvalError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    problems = [
        _problem(line, f"{path}, line {number}")
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if len(problems) < at_least:
        raise EvalError(f"{path} has {len(problems)} problems, and needs at least {at_least}")
    return problems


def _problem(line: str, place: str) -> Problem:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise EvalError(
            f"{place}, column {error.colno}: {error.msg}. Each line must be one JSON object."
        ) from error
    for field in FIELDS:
        text = record.get(field) if isinstance(record, dict) else None
        if not isinstance(text, str) or not text.strip():
            raise EvalError(f'{place}: needs an object with text under "{field}"')
    # lm_eval would mark every reply to such a problem wrong, on both sides.
    if not FINAL_ANSWER.search(answer := record["answer"].strip()):
        raise EvalError(f'{place}: the answer must end like "#### 42", not {answer[-20:]!r}')
    return {"question": record["question"], "answer": answer}


def _from_hub() -> tuple[list[Problem], list[Problem]]:
    import datasets

    try:
        splits = datasets.load_dataset(*HUB_DATASET)
    except HUB_ERRORS as error:
        raise EvalError(
            f"cannot get {HUB_DATASET[0]} from the hub ({error}). "
            "--data DIR reads train.jsonl and test.jsonl instead."
        ) from error
    return splits["train"].to_list(), splits["test"].to_list()
