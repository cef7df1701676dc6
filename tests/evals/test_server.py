"""`evals.server` leaves no process behind. A small script stands in for `moe-plugin serve`."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil
import pytest

from evals import server
from evals.errors import EvalError

STAND_IN = """
import http.server, json, os, signal, subprocess, sys, time

if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
worker = subprocess.Popen(["sleep", "600"])
print(os.getpid(), worker.pid, flush=True)
if "crash" in sys.argv:
    sys.exit("no such model")
if "hang" in sys.argv:
    time.sleep(600)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps([sys.argv[1:], dict(os.environ)]).encode())

http.server.HTTPServer((sys.argv[-3], int(sys.argv[-1])), Handler).serve_forever()
"""
CALLER = """
import pathlib, signal, sys, time
from evals import server

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
signal.signal(signal.SIGHUP, signal.SIG_DFL)
server.COMMAND = (sys.executable, "-c", sys.argv[1])
with server.serve([], {}, pathlib.Path(sys.argv[2])):
    print("ready", flush=True)
    time.sleep(600)
"""


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "COMMAND", (sys.executable, "-c", STAND_IN))
    return tmp_path / "logs" / "server.log"


def alive(log):
    """The stand-in and its worker, unless they are gone."""

    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, log.read_text().split()[:2]) if runs(pid)]


def assert_stopped(log):
    deadline = time.monotonic() + 60
    while alive(log):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_passes_on_arguments_and_environment(log):
    words = ["a model; $(true)", "--hf-overrides", '{"a": "b c"}']
    handler = signal.getsignal(signal.SIGTERM)
    with server.serve(words, {"MOE_PLUGIN_MODE": "off"}, log) as url:
        arguments, environment = httpx.get(url).json()
        assert len(alive(log)) == 2
    assert arguments == [*words, "--host", "127.0.0.1", "--port", url.rpartition(":")[2]]
    assert environment["MOE_PLUGIN_MODE"] == "off"
    assert environment["VLLM_NO_USAGE_STATS"] == "1"
    assert signal.getsignal(signal.SIGTERM) == handler
    assert_stopped(log)


def test_kills_a_server_that_will_not_stop(log, monkeypatch):
    monkeypatch.setattr(server, "STOP_SECONDS", 0.2)
    with pytest.raises(ZeroDivisionError), server.serve(["stubborn"], {}, log):
        raise ZeroDivisionError
    assert_stopped(log)


def test_a_failed_start_shows_the_log(log):
    expected = r"(?s)exited with code 1.*no such model"
    with pytest.raises(EvalError, match=expected), server.serve(["crash"], {}, log):
        pass
    assert_stopped(log)


def test_gives_up_on_a_server_that_never_answers(log):
    with pytest.raises(EvalError, match="not ready after 1 s"), server.serve(["hang"], {}, log, 1):
        pass
    assert_stopped(log)


@pytest.mark.parametrize("number", server.STOP_SIGNALS)
def test_a_signal_to_the_caller_stops_the_server(log, number):
    command, root = [sys.executable, "-c", CALLER, STAND_IN, log], Path(server.__file__).parents[1]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=root) as caller:
        assert caller.stdout.readline() == b"ready\n"
        assert len(alive(log)) == 2
        caller.send_signal(number)
    assert caller.returncode != 0
    assert_stopped(log)
