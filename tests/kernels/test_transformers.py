"""`experts_implementation="moe_kernels"`, against transformers' own eager experts."""

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS, FP8Experts
from transformers.integrations.moe import use_experts_implementation

import moe_kernels
from moe_kernels import fp8, ops
from moe_kernels import transformers as integration
from moe_kernels.transformers import Unsupported
from tests.kernels.support import DEVICE

native = pytest.mark.backends("native")
EXPERTS, HIDDEN, TOP_K = 4, 128, 2
SILU_WITH_A_CAP = nn.Sequential(nn.SiLU(), nn.Hardtanh(-1, 900))
SIZES = {
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_local_experts": EXPERTS,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": TOP_K,
}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The `Experts` of each call of our op."""
    seen = []

    def fused_experts(x, weights, ids, experts, **options):
        seen.append(experts)
        return ops.fused_experts(x, weights, ids, experts, **options)

    monkeypatch.setattr(moe_kernels, "fused_experts", fused_experts)
    monkeypatch.setattr(integration, "VERIFIED_TOKENS", 2)
    monkeypatch.setattr(integration, "_verified", set())
    torch.manual_seed(0)
    return seen


def experts_of(family, name, **changes):
    """Weights large enough to reach the limits that some activations have."""
    config = transformers.AutoConfig.for_model(family).get_text_config()
    for key, value in (SIZES | changes).items():
        setattr(config, key, value)
    source = getattr(getattr(transformers.models, family), f"modeling_{family}")
    module = getattr(source, name)(config).to(DEVICE)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module


def batch(tokens=9):
    weights, ids = torch.rand(tokens, EXPERTS, device=DEVICE).topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device=DEVICE), ids, weights


@torch.no_grad()
def run(module, implementation, inputs):
    module.config._experts_implementation_internal = implementation
    return module(*inputs)


def error(got, right):
    return float((got - right).abs().max() / right.square().mean().sqrt())


@pytest.fixture
def model():
    small = {"vocab_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.GraniteMoeConfig(**SIZES, **small, initializer_range=0.2)
    build = transformers.AutoModelForCausalLM.from_config
    return build(config, experts_implementation="moe_kernels").eval().to(DEVICE)


def test_a_whole_model(model, calls):
    ids = torch.randint(64, (2, 5), device=DEVICE)
    ours = model(ids).logits  # with gradients on, as many users run a model
    assert len(calls) == 2
    model.set_experts_implementation("eager")
    assert error(ours.detach(), model(ids).logits.detach()) < 1e-4
    assert len(calls) == 2


@native
@pytest.mark.parametrize(
    ("family", "name", "changes", "fields"),
    [
        ("mixtral", "MixtralExperts", {"hidden_act": "gelu"}, {"activation": "gelu"}),
        ("mixtral", "MixtralExperts", {"hidden_act": "gelu_new"}, {"activation": "gelu_tanh"}),
        ("mixtral", "MixtralExperts", {"swiglu_limit": 3}, {"swiglu_limit": None}),  # not its own
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 3.0}, {"swiglu_limit": 3.0}),
        ("gpt_oss", "GptOssExperts", {}, {"interleaved": True, "swiglu_beta": 1}),
        ("nemotron_h", "NemotronHExperts", {}, {"gated": False, "activation": "relu2"}),
    ],
)
def test_other_kinds_of_experts(family, name, changes, fields, calls):
    module, inputs = experts_of(family, name, **changes), batch()
    right = run(module, "eager", inputs)
    before = {key: value.clone() for key, value in module.state_dict().items()}
    with torch.inference_mode():
        assert error(run(module, "moe_kernels", inputs), right) < 1e-4
    (experts,) = calls
    assert {key: getattr(experts, key) for key in fields} == fields
    assert experts.w13.is_contiguous() and experts.w2.is_contiguous()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not any(parameter.is_inference() for parameter in module.parameters())


def test_block_fp8():
    plain, inputs = experts_of("mixtral", "MixtralExperts"), batch()
    kind = use_experts_implementation(
        type("FP8", (FP8Experts,), {}), experts_interface=ALL_FP8_EXPERTS_FUNCTIONS
    )
    quantized = kind(plain.config, block_size=(128, 128)).to(DEVICE)
    for name, weight in plain.named_parameters():
        values, scale = fp8.quantize(weight.data, (128, 128))
        getattr(quantized, name).data, getattr(quantized, f"{name}_scale_inv").data = values, scale
    got, right = run(quantized, "moe_kernels", inputs), run(plain, "eager", inputs)
    # Two weights and two activations are each rounded to three bits of mantissa.
    assert ((got - right).norm(dim=1) / right.norm(dim=1)).max() < 0.1

    static = kind(plain.config, block_size=(128, 128), activation_scheme="static").to(DEVICE)
    with pytest.raises(Unsupported, match="static scales"):
        run(static, "moe_kernels", inputs)


@native
@pytest.mark.parametrize("trained", ["experts", "embed_tokens", "router"])
def test_training_is_an_error(model, trained):
    for name, parameter in model.train().named_parameters():
        parameter.requires_grad_(trained in name)
    ids = torch.randint(64, (1, 5))
    with pytest.raises(Unsupported, match="no backward pass"):
        model(ids, labels=ids).loss.backward()


@native
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda module: setattr(module, "act_fn", nn.Mish()), "none of those"),
        (lambda module: setattr(module, "act_fn", SILU_WITH_A_CAP), "none of those"),
        (lambda module: setattr(module, "act_fn", nn.PReLU()), "weights of its own"),
        (lambda module: setattr(module, "has_post_expert_norm", True), "normalizes"),
        (lambda module: module.double(), "float64"),
        (lambda module: module.to("meta"), "on meta"),
    ],
)
def test_what_we_cannot_compute_is_an_error(change, reason, calls):
    module = experts_of("mixtral", "MixtralExperts")
    change(module)
    with pytest.raises(Unsupported, match=f"cannot run MixtralExperts: .*{reason}"):
        run(module, "moe_kernels", batch())
    assert not calls


@native
def test_a_model_that_would_ignore_us_is_an_error():
    build = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        config = transformers.Llama4TextConfig(num_hidden_layers=1)
        with pytest.raises(Unsupported, match="does not let transformers replace"):
            build(config).set_experts_implementation("moe_kernels")
        with pytest.raises(Unsupported, match="does not let transformers replace"):
            build(config, experts_implementation="moe_kernels")
        dense = transformers.LlamaConfig(num_hidden_layers=1)
        assert build(dense, experts_implementation="moe_kernels").num_parameters()


@pytest.mark.backends("triton")
def test_a_wrong_triton_kernel_is_never_used(monkeypatch, calls):
    monkeypatch.setattr(ops, "fused_experts", lambda x, *_, **__: torch.zeros_like(x))
    with pytest.raises(Unsupported, match="differ from the reference"):
        run(experts_of("mixtral", "MixtralExperts"), "moe_kernels", batch())
    assert not calls


@native
def test_compiled_and_under_autocast(monkeypatch):
    monkeypatch.setattr(moe_kernels, "fused_experts", ops.fused_experts)
    module, (x, ids, weights) = experts_of("mixtral", "MixtralExperts"), batch()
    ours = run(module, "moe_kernels", (x, ids, weights))
    with torch.no_grad():
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        assert torch.equal(compiled(x, ids, weights), ours)
        with torch.autocast("cpu", torch.bfloat16):
            narrow = module(x.bfloat16(), ids, weights)
    assert narrow.dtype == torch.bfloat16
    assert error(narrow, ours) < 0.05
