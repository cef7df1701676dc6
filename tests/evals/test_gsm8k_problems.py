import json

import datasets
import pytest

from evals.errors import EvalError
from evals.gsm8k.problems import load_problems, read_problems

PROBLEM = {"question": "Zoë has 600\u2028twice. How many?", "answer": "2 × 600\n#### 1,200"}
LINE = json.dumps(PROBLEM, ensure_ascii=False)


@pytest.mark.parametrize(
    "text",
    [
        f"{LINE}\n{LINE}",
        f"\ufeff{LINE}\r\n\r\n{LINE}\r\n",
        2 * (json.dumps({"id": 7} | PROBLEM | {"answer": PROBLEM["answer"] + " \n"}) + "\n"),
    ],
)
def test_reads(tmp_path, text):
    path = tmp_path / "test.jsonl"
    path.write_bytes(text.encode())
    assert read_problems(path) == [PROBLEM, PROBLEM]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "has 0 problems"),
        (LINE.encode("utf-16"), "not UTF-8"),
        (f"{LINE}\n{LINE[:20]}".encode(), "line 2: Invalid JSON.*column .*one JSON object"),
        (f"[{LINE}]".encode(), 'line 1: .*"question"'),
        (b'{"question": "Q", "answer": 4}', "line 1: answer: .*string"),
        (b'{"question": "Q", "answer": "It is 4."}', "line 1: the answer must end like"),
    ],
)
def test_names_what_is_wrong(tmp_path, content, message):
    path = tmp_path / "test.jsonl"
    path.write_bytes(content)
    with pytest.raises(EvalError, match=message):
        read_problems(path)


def test_needs_both_files_and_five_examples(tmp_path):
    (tmp_path / "train.jsonl").write_text(f"{LINE}\n" * 4)
    with pytest.raises(EvalError, match="has 4 problems, and needs at least 5"):
        load_problems(tmp_path, None)
    (tmp_path / "train.jsonl").write_text(f"{LINE}\n" * 5)
    with pytest.raises(EvalError, match=r"test\.jsonl: No such file"):
        load_problems(tmp_path, None)


def test_the_hub(monkeypatch):
    rows = datasets.Dataset.from_list([PROBLEM] * 6)
    hub = {("openai/gsm8k", "main"): {"train": rows, "test": rows}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    problems = load_problems(None, 2)
    assert (problems.train, problems.test) == ([PROBLEM] * 6, [PROBLEM] * 2)


def test_a_hub_that_cannot_be_reached(monkeypatch):
    def offline(*name):
        raise ConnectionError("no route")  # what datasets raises with no network

    monkeypatch.setattr(datasets, "load_dataset", offline)
    with pytest.raises(EvalError, match=r"no route.*--data DIR"):
        load_problems(None, 2)
