"""The command and the real lm_eval, against small servers that do sums."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from evals import fingerprint, halves, sides
from evals.command import ERROR, FAILED, INCONCLUSIVE, INTERRUPTED, PASSED
from evals.gsm8k.__main__ import main

COUNT = 12
LAYER = {"router": "moe-plugin", "experts": "moe-plugin", "experts_reason": "FP8", "verdict": "ok"}


class Adder(ThreadingHTTPServer):
    """Answers "What is A + 1?", wrongly for A in `wrong`, and with `broken[A]` if there is one."""

    request_queue_size = COUNT

    def __init__(self, mode):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.wrong, self.broken, self.prompts, self.key = set(), {}, [], None
        self.pages = {
            "/v1/models": {"data": [{"id": "adder, v1=new"}]},
            "/v1/moe/status": {"mode": mode, "ranks": [{"layers": [LAYER]}]},
            "/metrics": "process_start_time_seconds 1.0",
        }

    def complete(self, request):
        self.prompts.append(request["prompt"])
        number = int(re.findall(r"What is (\d+)", request["prompt"])[-1])
        choice = {"text": f" #### {number + 1 + (number in self.wrong)}", "finish_reason": "stop"}
        status, changes = self.broken.get(number, (200, {}))
        return status, {"choices": [choice | changes]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.reply(404 if page is None else 200, page)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply(*self.server.complete(request))

    def reply(self, status, body):
        if status is None:
            return  # the connection just closes
        wanted = self.server.key and f"Bearer {self.server.key}"
        self.send_response(status if self.headers["Authorization"] == wanted else 401)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *_):
        pass


def adder(mode):
    with Adder(mode) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def off():
    yield from adder("off")


@pytest.fixture
def on():
    yield from adder("full")


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "it's: {a} [data] *folder, #1"
    folder.mkdir()
    for name, numbers in (("train", range(100, 108)), ("test", range(COUNT))):
        rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in numbers]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder


@pytest.fixture
def gate(data, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*words):
        code = main([*map(str, words), "--data", str(data), "--output", str(tmp_path / "out")])
        return code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def by_url(gate, off, on):
    return lambda *words: gate("--off-url", off.url, "--on-url", f"{on.url}/v1/", *words)


@pytest.fixture
def starts(monkeypatch, off, on):
    """The mode and arguments of each server that the command starts."""
    seen = []

    @contextlib.contextmanager
    def serve(arguments, environment, log):
        seen.append((environment["MOE_PLUGIN_MODE"], *arguments))
        if "--interrupt" in arguments:
            raise KeyboardInterrupt
        yield off.url if environment["MOE_PLUGIN_MODE"] == "off" else on.url

    monkeypatch.setattr(sides, "serve", serve)
    monkeypatch.delenv("MOE_PLUGIN_MODE", raising=False)
    return seen


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "model.safetensors").write_text("weights")
    return str(folder)


def test_passes_when_answers_change_both_ways(by_url, off, on):
    off.wrong, on.wrong = {0}, {1, 2}
    code, output = by_url()
    assert code == PASSED
    assert re.search(r"strict-match +0.917 ± 0.083 +0.833 ± 0.112 +2 +1 +0.5\n", output)
    assert "would detect a drop of 0." in output
    assert sorted(off.prompts) == sorted(on.prompts)
    assert [prompt.count("Question:") for prompt in on.prompts] == [5 + 1] * COUNT


def test_fails_on_a_drop(by_url, on):
    on.wrong = set(range(6))
    code, output = by_url()
    assert code == FAILED
    assert "FAILED: strict-match fell by 0.500" in output


@pytest.mark.parametrize(("right_before", "problems"), [(4, 4), (4, 50), (0, COUNT)])
def test_a_score_of_zero_never_passes(by_url, data, off, on, right_before, problems):
    rows = [{"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(60)]
    (data / "test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    off.wrong, on.wrong = set(range(right_before, problems)), set(range(problems))
    code, output = by_url("--limit", problems, "--concurrency", COUNT)
    assert (code, len(on.prompts)) == (INCONCLUSIVE, problems)
    assert "INCONCLUSIVE" in output
    assert "PASSED" not in output


def test_says_whose_kernels_ran(by_url, on):
    speed = [{"tokens": [1, 16], "serves": "moe-plugin"}, {"tokens": [17, 512], "serves": "vllm"}]
    layers = on.pages["/v1/moe/status"]["ranks"][0]["layers"]
    layers[:] = [LAYER | {"speed": speed}] * 2
    output = by_url()[1]
    assert "mode full, 2 layers: routing by moe-plugin, experts by moe-plugin (FP8), but" in output
    assert "by vLLM for batches of 17 to 512 tokens" in output
    assert "does NOT test" not in output
    layers[:] = [LAYER | {"experts": "MarlinExperts"}]
    assert "experts by MarlinExperts (FP8), audit ok; so this does NOT test" in by_url()[1]


@pytest.mark.parametrize(
    ("asked", "used"), [("", "force"), ("off", "force"), ("full", "full"), (" Audit", "audit")]
)
def test_our_kernels_are_forced_unless_another_mode_is_asked_for(monkeypatch, asked, used):
    monkeypatch.setenv("MOE_PLUGIN_MODE", asked)
    modes = [sides.Started(name, "model", [], None, None).mode for name in ("off", "on")]
    assert modes == ["off", used]


@pytest.mark.parametrize(
    ("failure", "concurrency"),
    [
        ((500, {}), 1),
        ((400, {}), 8),
        ((None, {}), 8),
        ((200, {"text": None}), 1),
        ((200, {"finish_reason": "abort"}), 8),
    ],
)
def test_a_failed_request_is_an_error_and_is_not_kept(by_url, off, on, failure, concurrency):
    on.broken = {3: failure}
    code, output = by_url("--concurrency", concurrency)
    assert code == ERROR
    assert re.search("error: a request .*, so there is no score", output)
    on.broken = {}
    code, output = by_url("--concurrency", concurrency)
    assert (code, len(off.prompts)) == (PASSED, COUNT)
    assert "1.000 ± 0.000   1.000 ± 0.000" in output


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (None, "has no /v1/moe/status"),
        ({"mode": "off", "ranks": []}, "should be on"),
        ({"mode": "full", "ranks": [{"layers": []}]}, "no MoE layer"),
        ("<html>", "gave no JSON"),
    ],
)
def test_the_plugin_must_be_on(by_url, off, on, status, message):
    on.pages["/v1/moe/status"] = status
    code, output = by_url()
    assert (code, off.prompts) == (ERROR, [])
    assert message in output


def test_the_plugin_must_be_off(gate, by_url, off, on):
    code, output = gate("--off-url", on.url, "--on-url", on.url)
    assert code == ERROR
    assert "should be off" in output
    del off.pages["/v1/moe/status"]
    code, output = by_url()
    assert code == PASSED
    assert "taken to be stock vLLM" in output


def test_a_named_model_must_be_served(by_url):
    code, output = by_url("other")
    assert code == ERROR
    assert "serves adder, v1=new, not other" in output


def test_api_key(by_url, off, on, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "meant for someone else")
    assert by_url()[0] == PASSED
    off.key = on.key = "s3cret"
    code, output = by_url()
    assert code == ERROR
    assert "wants an API key" in output
    assert by_url("--api-key", "s3cret", "--fresh")[0] == PASSED
    on.broken = {0: (500, {})}
    code, output = by_url("--api-key", "s3cret", "--fresh")
    assert code == ERROR
    assert "s3cret" not in output + "".join(f.read_text() for f in (tmp_path / "out").iterdir())


def test_a_url_is_reused_only_for_the_same_process(by_url, off, on):
    by_url()
    on.pages["/metrics"] = "process_start_time_seconds 2.0"
    by_url()
    assert (len(off.prompts), len(on.prompts)) == (COUNT, 2 * COUNT)
    del on.pages["/metrics"]
    by_url()
    by_url()
    assert (len(off.prompts), len(on.prompts)) == (COUNT, 4 * COUNT)


def test_a_finished_half_survives_an_interruption(gate, starts, model):
    assert gate(model, "-tp", 2, "--on-args=--interrupt")[0] == INTERRUPTED
    code, output = gate(model, "-tp", 2, "--on-args=--seed '1 2'")
    assert code == PASSED
    assert "off: reusing" in output
    assert starts == [
        ("off", model, "-tp", "2"),
        ("force", model, "-tp", "2", "--interrupt"),
        ("force", model, "-tp", "2", "--seed", "1 2"),
    ]


def test_a_stale_half_is_not_reused(gate, starts, model, data, tmp_path, monkeypatch):
    def halves_run(*words):
        starts.clear()
        assert gate(model, *words)[0] == PASSED
        return len(starts)

    source = tmp_path / "some_kernels" / "__init__.py"
    source.parent.mkdir()
    source.write_text("FACTOR = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(fingerprint, "SOURCES", (*fingerprint.SOURCES, "some_kernels"))
    assert (halves_run(), halves_run()) == (2, 0)
    for words in (["--fresh"], ["--limit", 11], ["--max-tokens", 9], ["--dtype", "half"]):
        assert halves_run(*words) == 2, words
    for path in (source, tmp_path / "model" / "model.safetensors", data / "train.jsonl"):
        path.write_text(path.read_text().replace("10", "20") + "\n")
        assert halves_run() == 2, path
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    assert halves_run() == 2
    monkeypatch.setenv("MOE_PLUGIN_MODE", "audit")
    assert (halves_run(), starts) == (1, [("audit", model)])
    monkeypatch.setattr(halves, "FORMAT", halves.FORMAT + 1)
    assert halves_run() == 2
    for path in (tmp_path / "out").glob("on-*.json"):
        path.write_text(path.read_text()[:100])
    assert (halves_run(), halves_run()) == (1, 0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--limit", "0"], "not a positive integer"),
        (["--port", "8000"], "not passed on"),
        (["--on-url", "http://127.0.0.1:1"], "give both"),
        (["--on-url", "127.0.0.1:1"], "does not start with http"),
        (["--on-url=http://127.0.0.1:1", "--off-url=http://127.0.0.1:2", "-tp", "2"], "no vLLM"),
    ],
)
def test_bad_arguments(gate, capsys, words, message):
    with pytest.raises(SystemExit, match=str(ERROR)):
        gate(*words)
    assert message in capsys.readouterr().err
