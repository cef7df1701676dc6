"""The whole gate, with the servers that it starts itself, on a tiny model."""

import json
import re

import psutil
import torch
import transformers

from evals.command import FAILED, PASSED
from evals.gsm8k.__main__ import main
from tests.support.checkpoints import VOCAB, make_checkpoint

EXAMPLE = {"question": "2 + 2?", "answer": "#### 4"}
QUESTIONS = [
    "Ada has 3 figs and eats 1. How many are left?",
    "A bus seats 40. How many do 3 buses seat?",
    "What is half of 18?",
    "Tom walks 2 km a day. How far in a week?",
    "Eggs cost $4 a box. What do 5 boxes cost?",
    "A rope of 12 m is cut in 4. How long is a piece?",
    "Lin is 9 and Bo is twice that. How old is Bo?",
    "How many legs have 6 ants?",
    "A tank holds 90 l and leaks 5 l an hour. When is it empty?",
    "Mia reads 15 pages a night. How many in 4 nights?",
    "7 friends share 56 nuts. How many each?",
    "A $30 hat is 10% off. What does it cost?",
    "How many minutes are in 3 hours?",
    "Sam had 20 stamps, sold 8 and bought 5. How many now?",
    "A garden is 6 m by 7 m. What is its area?",
    "Two dozen rolls, less the 5 that burnt: how many?",
]
FIRST_SPARE_TOKEN = 258


def make_model_and_problems(folder):
    """A random model that can only say "#### N". The right N is the one that transformers says."""
    make_checkpoint(folder, "glm4_moe")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.lm_head.weight.data[:FIRST_SPARE_TOKEN] = 0
    model.save_pretrained(folder)
    path = folder / "tokenizer.json"
    spec = json.loads(path.read_text())
    vocabulary = spec["model"]["vocab"]
    for token in range(FIRST_SPARE_TOKEN, VOCAB):
        vocabulary[f"####Ġ{token}"] = vocabulary.pop(f"<{token}>")
    path.write_text(json.dumps(spec))

    tokenizer, problems = transformers.AutoTokenizer.from_pretrained(folder), []
    shots = 5 * "Question: {question}\nAnswer: {answer}\n\n".format(**EXAMPLE)
    for question in QUESTIONS:
        ids = tokenizer(f"{shots}Question: {question}\nAnswer:", return_tensors="pt").input_ids
        with torch.no_grad():
            answer = tokenizer.decode(model(ids).logits[0, -1].argmax())
        problems.append({"question": question, "answer": answer})
    for name, rows in (("train", [EXAMPLE] * 5), ("test", problems)):
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def test_passes_and_then_fails_with_the_factor_applied_twice(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "0")
    model, output = tmp_path / "model", tmp_path / "output"
    make_model_and_problems(model)
    words = [model, "--data", model, "--output", output, "--max-tokens", 1, "--api-key", "key"]
    words = [*map(str, words), "--dtype", "float32", "--kv-cache-memory-bytes", "64M"]
    children = set(psutil.Process().children())

    assert main(words) == PASSED
    report = capsys.readouterr().out
    assert "2 layers: routing by moe-plugin" in report
    assert re.search(r"strict-match +1.000 ± 0.000 +1.000 ± 0.000", report)

    fault = "--on-args=--worker-extension-cls evals.fault.ScaleRoutedOutput"
    assert main([*words, fault]) == FAILED
    report, progress = capsys.readouterr()
    assert "FAILED: strict-match fell" in report
    assert "off: reusing" in progress
    assert set(psutil.Process().children()) <= children
