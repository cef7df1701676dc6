"""The real default model: through the Triton kernels, and served as the README says."""

import openai
import pytest
import torch
import transformers

import moe_kernels
from evals.server import serve
from moe_kernels import Experts, Routing, accuracy, fp8, reference
from moe_plugin.commands.serve import DEFAULT_MODEL

pytestmark = pytest.mark.xdist_group("granite")  # one download, and one copy in memory

# Two weights and two activations are each rounded to three bits of mantissa, about 2.7% apiece.
FP8_ERROR = 0.08
TEXT = "The capital of France is Paris, and the square root of 144 is 12. def main(): return"


def test_a_real_layer_through_the_triton_block_fp8_kernels(monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)
    block, seen = model.model.layers[12].block_sparse_moe, {}
    block.register_forward_hook(lambda _, x, y: seen.update(x=x[0][0], y=y[0].float()))
    tokens = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)(TEXT, return_tensors="pt")
    with torch.no_grad():
        model(**tokens)
        logits = seen["x"] @ block.router.weight.T
    w13, w13_scale = fp8.quantize(block.experts.gate_up_proj.data, (128, 128))
    w2, w2_scale = fp8.quantize(block.experts.down_proj.data, (128, 128))
    experts = Experts(w13, w2, w13_scale, w2_scale, (128, 128))

    monkeypatch.setenv("MOE_KERNELS_INTERPRET", "1")
    assert moe_kernels.runs_triton(logits.device)
    for rows in (slice(3, 5), slice(3, 21)):  # the decode path, then the batch path
        x, right = seen["x"][rows], seen["y"][rows]
        got = moe_kernels.fused_moe(x, logits[rows], Routing(8), experts)
        assert ((got - right).norm(dim=1) / right.norm(dim=1)).max() < FP8_ERROR
        # Element by element, against the reference that rounds at the same points.
        call = x, *reference.grouped_topk(logits[rows], Routing(8)), experts
        exact = reference.fused_experts(*call, out_dtype=torch.float32)
        accuracy.compare("the layer", got, exact, accuracy.tolerance(*call, x.dtype))


@pytest.mark.parametrize(
    ("arguments", "weights"),
    [([], "unquantized"), (["--quantization", "fp8_per_block"], "fp8_block")],
)
def test_moe_plugin_serve(tmp_path, arguments, weights):
    log = tmp_path / "log"
    with serve(arguments, {"MOE_PLUGIN_CPU": "", "MOE_KERNELS_INTERPRET": "0"}, log) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        options = {"model": DEFAULT_MODEL, "temperature": 0, "stream": True}
        chunks = list(client.chat.completions.create(messages=question, max_tokens=10, **options))
        assert len(chunks) > 3
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        chunks = client.completions.create(prompt="1, 2, 3, 4,", max_tokens=5, **options)
        assert "".join(chunk.choices[0].text for chunk in chunks).startswith(" 5, 6")
        (rank,) = client.get("/moe/status", cast_to=object)["ranks"]
    assert "no GPU found" in log.read_text()
    assert len(rank["layers"]) == 24
    for layer in rank["layers"]:
        assert layer["quantization"].startswith(weights)
        assert (layer["router"], layer["experts"]) == ("moe-plugin", "moe-plugin")
        assert layer["verdict"] == "ok"
