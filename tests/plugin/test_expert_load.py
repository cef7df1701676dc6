"""The counting in one worker, on what the CPU host's servers cannot show."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from vllm.forward_context import DPMetadata, set_forward_context
from vllm.model_executor.layers.fused_moe.router.zero_expert_router import ZeroExpertRouter

from moe_plugin import load
from moe_plugin.adapter.expert_load.counter import Counter
from moe_plugin.adapter.expert_load.rows import Share
from moe_plugin.adapter.expert_load.worker import REPEATED, Counting, why_not_counted
from tests.support import monolithic
from tests.support.toy import EXPERTS, TOP_K, inputs

CPU = torch.device("cpu")


class Worker:
    """Steps as vLLM's GPU worker does: with padded batches, and with requests in its warm-up."""

    def __init__(self, toy, block, draft=None, visits=1):
        self.toy, self.block, self.visits = toy, block, visits
        self.device, self.model_runner, self.max_num_tokens = CPU, self, 32
        self.model_config = toy.vllm_config.model_config
        self.parallel_config = toy.vllm_config.parallel_config
        self.get_model, self.get_draft_model = lambda: block, lambda: draft
        self.counting = Counting(self)
        self.load_model()
        self.compile_or_warm_up_model()

    def load_model(self):
        self.toy.load(self.block)

    def compile_or_warm_up_model(self):
        self.execute_model(inputs(32), 32)

    def prepare_inputs(self, tokens):
        return SimpleNamespace(num_tokens=tokens)

    @torch.no_grad()
    def execute_model(self, x, real_tokens=None):
        if real_tokens:
            self.prepare_inputs(real_tokens)
        with set_forward_context(None, self.toy.vllm_config):
            for _ in range(self.visits):
                self.block(x.clone())

    def layers(self):
        return load.merge([self.counting.report()])["layers"]


def chosen(block, x):
    best = block.gate(x).float().sort(descending=True, stable=True).indices[:, :TOP_K]
    return best.flatten().bincount(minlength=EXPERTS).tolist()


def test_only_the_real_rows_of_real_batches_are_counted(toy, mode):
    block, x, heard = toy.build(factor=1), inputs(16), []
    block.experts.router.set_capture_fn(heard.append)  # as --enable-return-routed-experts does
    worker = Worker(toy, block)
    worker.execute_model(x, 11)
    worker.execute_model(-x)  # a dummy batch
    worker.compile_or_warm_up_model()  # as after ranks are added
    worker.execute_model(x[11:15], 3)
    (layer,) = worker.layers()
    assert (layer["tokens"], layer["tokens_per_expert"]) == (14, chosen(block, x[:14]))
    assert [len(ids) for ids in heard] == [32, 16, 16, 32, 4]


@pytest.mark.parametrize(
    ("visits", "reason"), [(0, "its 5 tokens made 20 choices, and 0 were seen"), (2, REPEATED)]
)
def test_a_layer_that_does_not_run_once_says_so(toy, visits, reason):
    worker = Worker(toy, toy.build(factor=1))
    worker.visits = visits
    worker.execute_model(inputs(8), 5)
    assert [layer["not_counted"] for layer in worker.layers()] == [reason]


def test_a_draft_layer_says_so(toy):
    target, draft = Worker(toy, toy.build(factor=1), draft=toy.build()).layers()
    assert target["tokens_per_expert"] == [0] * EXPERTS
    assert draft["not_counted"] == "it belongs to the draft model"


def test_layers_that_hide_their_choices(toy, monkeypatch):
    config = SimpleNamespace()
    assert "goes around" in why_not_counted(nn.Identity(), config)
    block = toy.build(factor=1)
    monolithic.use_gpt_oss_triton(block, monkeypatch)
    toy.load(block)
    kernel = block.experts._quant_method.moe_kernel.fused_experts
    kernel.supports_routing_replay_capture = lambda: False
    assert "routes for itself" in why_not_counted(block.experts, config)
    layer = toy.build().experts
    assert why_not_counted(layer, config) is None
    layer.router = ZeroExpertRouter.__new__(ZeroExpertRouter)
    assert "as expert 0" in why_not_counted(layer, config)


def test_a_kernel_that_routes_for_itself_and_tells(toy, monkeypatch):
    def tell(call):
        if (ids := call.get("routing_replay_out")) is not None:
            ids[:] = torch.tensor([0, 5, 6, 15])
        return call

    routing = {"scoring_func": "sigmoid", "use_grouped_topk": True, "bias": True}
    block = toy.build(factor=1, num_expert_group=1, topk_group=1, **routing)
    monolithic.use_flashinfer_fp8(block, monkeypatch, tell)
    worker = Worker(toy, block)
    worker.execute_model(inputs(8), 7)
    assert worker.layers()[0]["tokens_per_expert"] == [7, 0, 0, 0, 0, 7, 7] + [0] * 8 + [7]


@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_every_token_is_counted_by_one_rank(gathered, sequence_parallel):
    """Two data-parallel ranks of two tensor-parallel ranks each. Token n chooses expert n."""
    batches, pieces = [torch.arange(5), torch.arange(5, 8)], 2 if sequence_parallel else 1
    padded = [nn.functional.pad(batch, (0, -len(batch) % pieces), value=8) for batch in batches]
    shards = [batch.chunk(pieces) for batch in padded]
    metadata, total = DPMetadata(torch.tensor([5, 3])), torch.zeros(9)
    for data_rank, batch in enumerate(batches):
        for tensor_rank in range(2):
            ids = torch.cat(padded) if gathered else shards[data_rank][tensor_rank % pieces]
            counter = Counter(layers=1, experts=9, top_k=1, max_tokens=5, device=CPU)
            counter.begin(len(batch))
            with metadata.sp_local_sizes(pieces):
                share = Share(data_rank, tensor_rank, pieces)
                if found := share.rows(len(ids), SimpleNamespace(dp_metadata=metadata)):
                    counter.record(0, found[1], ids[found[0], None])
            counter.add(len(batch))
            total += torch.tensor(counter.read()[0])
    assert total.tolist() == [1] * 8 + [0]


def test_a_replayed_graph_counts_without_python():
    """Like a CUDA graph, the trace keeps only the ops, and fails if one of them reads a value."""
    counter = Counter(layers=2, experts=4, top_k=2, max_tokens=8, device=CPU)
    captured = torch.zeros((4, 2), dtype=torch.int32)
    replay = make_fx(lambda ids: counter.record(1, 0, ids))(captured)
    make_fx(lambda: counter.begin(3))()
    make_fx(lambda: counter.add(3))()
    for _ in range(2):
        counter.begin(3)
        replay(torch.tensor([[0, 1], [1, 2], [-1, 99], [3, 3]], dtype=torch.int32))
        counter.add(3)
    assert counter.read() == [[0, 0, 0, 0], [2, 4, 2, 0]]
