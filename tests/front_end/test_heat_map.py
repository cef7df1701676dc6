"""`moe-plugin load`, on made-up answers from a server."""

import sys

import httpx
import pytest

from moe_plugin.cli import main


def layer(index, counts):
    name = f"model.layers.{index}.mlp.experts"
    return {"layer": name, "tokens": sum(counts) // 2, "tokens_per_expert": counts}


@pytest.fixture
def command(monkeypatch, capsys):
    def run(answer, *words, width=80):
        def get(url, **options):
            run.asked = url, options["headers"]
            if isinstance(answer, Exception):
                raise answer
            if isinstance(answer, httpx.Response):
                return answer
            return httpx.Response(200, json={"layers": answer})

        monkeypatch.setattr(httpx, "get", get)
        monkeypatch.setattr(sys, "argv", ["moe-plugin", "load", *words])
        monkeypatch.setenv("COLUMNS", str(width))
        return main(), "".join(capsys.readouterr())

    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    return run


def test_each_expert_is_drawn_against_its_layers_mean(command):
    left_out = layer(11, []) | {"tokens": None, "tokens_per_expert": None, "not_counted": "why"}
    code, output = command([layer(9, [0, 2, 4, 10, 20, 44, 0, 0]), layer(10, [10] * 8), left_out])
    assert code == 0
    assert output.startswith("40 tokens.")
    assert output.splitlines()[3:] == [
        "layer  0         imbalance  idle",
        "    9  ·▁▂▄▆█··        4.4     3",
        "   10  ▄▄▄▄▄▄▄▄        1.0     0",
        "   11  not counted: why",
    ]


def test_experts_that_do_not_fit_go_on_below(command):
    output = command([layer(0, [1] * 256), layer(1, [1] * 255 + [0])], width=100)[1]
    rows = output.splitlines()[2:]
    assert max(map(len, rows)) <= 100
    assert "".join(rows).count("▄") == 511
    assert rows[-3].split() == ["layer", "216", "224", "232", "240", "248"]
    assert rows[-1] == "    1  " + "▄" * 39 + "·"


def test_a_server_with_no_tokens_yet(command):
    code, output = command([layer(0, [0] * 4)])
    assert (code, output.splitlines()[-1]) == (0, "model.layers.0.mlp.experts  ····")


@pytest.mark.parametrize("url", ["host:1", "http://host:1/v1/", "http://host:1/v1/moe/load"])
def test_the_url_as_users_type_it(command, monkeypatch, url):
    monkeypatch.setenv("VLLM_API_KEY", "key\n")
    command([layer(0, [2])], url)
    assert command.asked == ("http://host:1/v1/moe/load", {b"Authorization": b"Bearer key"})


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (httpx.ConnectError("refused"), "no answer from http://127.0.0.1:8000/v1/moe/load"),
        (httpx.Response(401), "Set VLLM_API_KEY"),
        (httpx.Response(404), "VLLM_PLUGINS=moe_plugin"),
        (httpx.Response(409), "MOE_PLUGIN_LOAD=1"),
        (httpx.Response(500, text="\x1b[2Jbroken\n"), r"gave 500: \x1b[2Jbroken\n"),
        (httpx.Response(200, text="<html>"), "did not answer with expert load"),
        ([layer(0, [-1, 3])], "did not answer with expert load"),
        ([], "no MoE layers"),
    ],
)
def test_a_failure_is_one_line(command, answer, message):
    code, output = command(answer)
    assert (code, output.count("\n")) == (2, 1)
    assert message in output


def test_a_servers_words_stay_text(command):
    output = command([layer(0, [2]) | {"layer": "[red]\x1b[2J"}])[1]
    assert r"[red]\x1b[2J" in output
    assert "\x1b" not in output
