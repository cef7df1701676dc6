import time
from functools import partial

import pytest

from moe_plugin.race.journal import Journal, Unavailable, WorkerError, supervise

# A worker cannot import a test module, so this becomes a module of its own.
FRAGILE = """
import os, time
from moe_plugin.race.trial import DeviceLost

def lose():
    raise DeviceLost("illegal memory access")

def job(journal):
    journal.attempt(("before",), lambda: {"pid": os.getpid()})
    for tokens in (1, 2):
        journal.attempt(("lost", tokens), lose, "loser")
    journal.attempt(("hung",), lambda: time.sleep(600), hang=0.1)
    journal.attempt(("after",), lambda: {"pid": os.getpid()})
"""


def fail(error):
    raise error


def test_a_run_goes_on_after_a_lost_device_and_a_hang(tmp_path, monkeypatch):
    (tmp_path / "fragile_job.py").write_text(FRAGILE)
    monkeypatch.syspath_prepend(tmp_path)
    from fragile_job import job

    assert supervise(job, tmp_path / "journal")
    results = Journal(tmp_path / "journal").results
    assert (
        results["lost", 1] == results["lost", 2] == {"error": "DeviceLost: illegal memory access"}
    )
    assert "hung" in results["hung",]["error"]
    assert results["before",]["pid"] != results["after",]["pid"]


def test_a_death_outside_any_attempt_is_not_blamed_on_an_interrupted_one(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        Journal(tmp_path / "journal").attempt(("cut",), partial(fail, KeyboardInterrupt()), hang=0)
    with pytest.raises(WorkerError):
        supervise(len, tmp_path / "journal")
    assert Journal(tmp_path / "journal").results == {}


def test_the_deadline_stops_a_worker(tmp_path):
    assert not supervise(len, tmp_path / "journal", deadline=time.time() + 0.001)


def test_results_outlive_a_cut_line_and_failures_can_be_forgotten(tmp_path):
    path = tmp_path / "journal"
    Journal(path).attempt(("good",), lambda: {"us": 1.0}, hang=0)
    path.write_text(path.read_text() + '\n{"key": ["cu')
    Journal(path).attempt(("bad",), partial(fail, ValueError("first\nsecond")), hang=0)
    Journal(path).attempt(("absent",), partial(fail, Unavailable("not here")), hang=0)
    assert Journal(path).attempt(("good",), pytest.fail) == {"us": 1.0}
    assert Journal(path).results["bad",] == {"error": "ValueError: first"}
    assert Journal(path).results["absent",] == {"skipped": "not here"}

    Journal(path).forget_failures()
    assert Journal(path).results == {("good",): {"us": 1.0}}
