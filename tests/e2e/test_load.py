"""Under a crowd of good, bad and vanishing clients, each answer is the one that it gets alone."""

import asyncio
import json
import random
import string
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import VOCAB, make_checkpoint
from tests.support.server import serve

CLIENTS, REQUESTS, WAVES = 64, 2000, 4
TOLERANCE = 1e-4
GROWTH_MIB = 24  # after the first wave, so 16 KiB a request
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
SHARES = {"plain": 25, "stream": 20, "chat": 20, "long": 5, "disconnect": 10, "malformed": 20}
MALFORMED = [
    (COMPLETIONS, b'{"prompt": "cut of'),
    (COMPLETIONS, b"\xff\xfe\x00not JSON"),
    (COMPLETIONS, b""),
    (COMPLETIONS, []),
    (COMPLETIONS, {}),
    (COMPLETIONS, {"prompt": ""}),
    (COMPLETIONS, {"prompt": [VOCAB + 1000]}),
    (COMPLETIONS, {"prompt": [-1]}),
    (COMPLETIONS, {"prompt": "x" * 600}),
    (COMPLETIONS, {"prompt": "x" * 600, "stream": True}),
    (COMPLETIONS, {"prompt": "x", "max_tokens": -1}),
    (COMPLETIONS, {"prompt": "x", "temperature": "warm"}),
    (COMPLETIONS, {"prompt": "x", "logprobs": 10**6}),
    (COMPLETIONS, {"prompt": "x", "model": "another"}),
    (CHAT, {"messages": "hello"}),
    (CHAT, {"messages": [{"content": "no role"}]}),
    ("/v1/moe/status", {}),
]


@dataclass(frozen=True, eq=False)
class Request:
    kind: str
    path: str
    body: object


def make_pool(rng):
    def text(shortest, longest):
        return "".join(rng.choices(string.ascii_letters + " .", k=rng.randint(shortest, longest)))

    def completion(kind, prompt, **options):
        body = {"prompt": prompt, "max_tokens": rng.randint(1, 6), "logprobs": 0}
        return Request(kind, COMPLETIONS, GREEDY | body | options)

    def chat(stream):
        body = {"messages": [{"role": "user", "content": text(1, 30)}], "stream": stream}
        return Request("chat", CHAT, GREEDY | body | {"max_tokens": 4, "logprobs": True})

    return {
        "plain": [completion("plain", text(1, 40)) for _ in range(16)],
        "stream": [completion("stream", text(1, 40), stream=True) for _ in range(16)],
        "chat": [chat(stream) for stream in (False, True) for _ in range(8)],
        # Asking for the prompt's logprobs also keeps it from the prefix cache.
        "long": [completion("long", text(300, 500), prompt_logprobs=0) for _ in range(4)],
        "disconnect": [
            completion("disconnect", text(1, 40), max_tokens=400, stream=stream)
            for stream in (False, True)
        ],
        "malformed": [Request("malformed", *case) for case in MALFORMED],
    }


async def answer(http, request):
    """Token ids and logprobs, whichever way they came."""
    async with http.post(request.path, json=request.body) as response:
        text = await response.text()
    assert response.status == 200, text
    replies = [text]
    if request.body.get("stream"):
        *replies, end = [line.removeprefix("data: ") for line in text.split("\n") if line]
        assert end == "[DONE]"
    tokens, logprobs = [], []
    for choice in (json.loads(reply)["choices"][0] for reply in replies):
        tokens += choice.get("token_ids") or []
        for row in (choice.get("prompt_logprobs") or [])[1:]:
            logprobs += [entry["logprob"] for entry in row.values()]
        found = choice.get("logprobs") or {}
        logprobs += found.get("token_logprobs", [])
        logprobs += [entry["logprob"] for entry in found.get("content", [])]
    assert len(logprobs) >= len(tokens) == request.body["max_tokens"]
    return tokens, logprobs


async def disconnect(http, request):
    if request.body["stream"]:
        async with http.post(request.path, json=request.body) as response:
            assert (await response.content.readline()).startswith(b'data: {"id"')
            response.close()
        return
    sending = asyncio.ensure_future(http.post(request.path, json=request.body))
    await asyncio.wait([sending], timeout=0.2)
    if not sending.cancel():
        sending.result().close()


async def refused(http, request):
    body = request.body if isinstance(request.body, bytes) else json.dumps(request.body)
    headers = {"Content-Type": "application/json"}
    async with http.post(request.path, data=body, headers=headers) as response:
        assert 400 <= response.status < 500, (request, await response.text())


async def crowd(http, requests, alone):
    """The largest difference of each valid request's logprobs from those it got alone."""
    waiting, errors = iter(requests), []

    async def client():
        for request in waiting:
            if request.kind == "malformed":
                await refused(http, request)
            elif request.kind == "disconnect":
                await disconnect(http, request)
            else:
                (tokens, logprobs), expected = await answer(http, request), alone[request]
                assert tokens == expected[0], request
                assert logprobs == pytest.approx(expected[1], abs=TOLERANCE), request
                errors.append(max(abs(a - b) for a, b in zip(logprobs, expected[1], strict=True)))

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return errors


def metrics(server):
    totals = Counter()
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            totals[sample.name] += sample.value
    return dict(totals)


def wait_until_idle(server):
    busy = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
    deadline = time.monotonic() + 120
    while any(map(metrics(server).__getitem__, busy)):
        assert time.monotonic() < deadline, "requests or their cache blocks were never released"
        time.sleep(0.1)


def resident_mib(server):
    front = psutil.Process(server.pid)
    return sum(one.memory_info().rss for one in [front, *front.children(recursive=True)]) / 2**20


async def run(server, pool, requests):
    timeout = aiohttp.ClientTimeout(total=600)
    # A kept connection may be closed by the server just as it is used again.
    connector = aiohttp.TCPConnector(force_close=True)
    async with aiohttp.ClientSession(server.url, timeout=timeout, connector=connector) as http:
        valid = [one for kind in ("plain", "stream", "chat", "long") for one in pool[kind]]
        alone = {request: await answer(http, request) for request in valid}
        server.take_counts()
        errors, memory = [], []
        for wave in range(WAVES):
            errors += await crowd(http, requests[wave::WAVES], alone)
            wait_until_idle(server)
            memory.append(resident_mib(server))
    return errors, memory


def test_a_crowd_gets_the_answers_it_gets_alone(tmp_path):
    rng = random.Random(0)
    pool = make_pool(rng)
    kinds = rng.choices(list(SHARES), list(SHARES.values()), k=REQUESTS)
    requests = [rng.choice(pool[kind]) for kind in kinds]
    model = make_checkpoint(tmp_path, "glm4_moe")
    # Long prompts are split, and share their steps with decodes.
    arguments = ("--dtype", "float32", "--max-num-batched-tokens", "256")
    with serve(model, *arguments, "--disable-uvicorn-access-log") as server:
        errors, memory = asyncio.run(run(server, pool, requests))
        counts, generated = server.take_counts(), metrics(server)["vllm:generation_tokens_total"]

    sent = Counter(kinds)
    print(f"sent {dict(sent)}; largest logprob difference {max(errors):.2g}; {counts}")
    print(f"{generated:.0f} tokens; MiB after each wave: {[round(size, 1) for size in memory]}")
    assert len(errors) == REQUESTS - sent["malformed"] - sent["disconnect"]
    assert counts["fused_moe"] > 0
    assert generated < sent["disconnect"] * 400 / 2, "abandoned requests ran to their end"
    assert max(memory) - memory[0] < GROWTH_MIB
