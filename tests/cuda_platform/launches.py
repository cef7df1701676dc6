"""Run our ops through Triton's real compiler and launcher, against `stub_driver.c`.

`test_launcher.py` starts this. Each call prints a line of JSON, and the driver one for each launch.
"""

import json
from dataclasses import replace

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from evals.speed.offline import empty, layer_of
from moe_kernels import Layer, Routing, tiles
from moe_kernels.gpu import layer as launchers

LAYER = Layer(16, 1024, 256, Routing(4, 4, 2, "sigmoid", True, 2.5), biased=True)


def main():
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    triton.runtime.driver.set_active(driver)
    tiles.machine_of = lambda device: tiles.H100

    routing, experts = layer_of(LAYER)  # with no memory, which the stub would not read anyway
    gluon = replace(experts, tuning=tiles.specialized_tuning(LAYER, tiles.H100))

    def call(name, tokens, experts):
        print(json.dumps({"call": name}), flush=True)
        x = empty(tokens, LAYER.hidden, dtype=torch.bfloat16)
        launchers.fused_moe(x, empty(tokens, LAYER.num_experts), routing, experts)

    call("decode", 1, experts)
    call("batch", 300, experts)
    call("gluon decode", 1, gluon)
    call("gluon batch", 300, gluon)
    with tiles.reserve_multiprocessors(120):
        call("batch beside communication", 300, experts)


if __name__ == "__main__":
    main()
