"""The arithmetic and order of graph timing, with a stand-in for CUDA's graphs and events."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.race import timing
from moe_plugin.race.trial import DeviceLost

LAUNCH_MS = 0.25


class Device:
    """A launch runs at once, or is kept if a graph is being captured."""

    def __init__(self):
        self.clock, self.capturing = 0.0, None

    def launch(self, kernel):
        if self.capturing is None:
            self.clock += LAUNCH_MS
            kernel()
        else:
            self.capturing.append(kernel)

    def CUDAGraph(self):
        kernels = []
        return SimpleNamespace(kernels=kernels, replay=lambda: [self.launch(k) for k in kernels])

    @contextlib.contextmanager
    def graph(self, graph):
        self.capturing = graph.kernels
        yield
        self.capturing = None

    def Event(self, enable_timing):
        event = SimpleNamespace(elapsed_time=lambda later: later.at - event.at)
        event.record = lambda: setattr(event, "at", self.clock)
        return event


@pytest.fixture
def device(monkeypatch):
    device = Device()
    for name in ("CUDAGraph", "graph", "Event"):
        monkeypatch.setattr(torch.cuda, name, getattr(device, name))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    return device


def test_the_time_is_per_call_and_the_result_is_the_replays(device):
    def call():
        captured, escaped = torch.empty(2), torch.ones(2)
        device.launch(lambda: captured.fill_(7))
        return captured, escaped

    microseconds, (captured, escaped) = timing.time_calls([call] * 4, graph=True)
    assert microseconds == 1000 * LAUNCH_MS
    assert (captured.tolist(), escaped.tolist()) == ([7, 7], [0, 0])


def test_a_failed_capture_gives_up_the_process(device):
    def call():
        if device.capturing is not None:
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.raises(DeviceLost, match="not permitted"):
        timing.time_calls([call], graph=True)
