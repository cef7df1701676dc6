"""GSM8K's problems, from the hub or from two JSON Lines files."""

import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from moe_plugin.log import first_fault
from moe_plugin.model_config import HUB_ERRORS

from ..errors import EvalError

HUB_DATASET = ("openai/gsm8k", "main")
SHOTS = 5
FINAL_ANSWER = re.compile(r"#### -?[0-9][0-9.,]*\Z")

Problem = dict[str, str]


class _Line(BaseModel):
    question: str = Field(pattern=r"\S")
    answer: str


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
        problem = _Line.model_validate_json(line)
    except ValidationError as invalid:
        needs = 'Each line must be one JSON object with text under "question" and "answer"'
        raise EvalError(f"{place}: {first_fault(invalid)}. {needs}.") from invalid
    # lm_eval would mark every reply to such a problem wrong, on both sides.
    if not FINAL_ANSWER.search(answer := problem.answer.strip()):
        raise EvalError(f'{place}: the answer must end like "#### 42", not {answer[-20:]!r}')
    return {"question": problem.question, "answer": answer}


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
