"""Router logits on which right and wrong routing differ clearly, and rounding changes nothing."""

from dataclasses import replace

import torch
from torch import Tensor

from moe_kernels import Routing, reference
from moe_plugin.audit.site import Unmeasurable

BACKGROUND = -4.0
CANDIDATES_PER_TOKEN = 8
LOGIT_JITTER = 0.05  # moves a score by more than bfloat16 rounds it
BIAS_JITTER = 1e-3
JITTERS = 3


def probe_logits(
    tokens: int, num_experts: int, routing: Routing, rival: Routing, local: Tensor
) -> Tensor:
    """Float32 logits on the CPU, for routings whose bias is there too.

    A few experts, spread over the groups, get well-spaced logits in a random order. Of such rows we
    keep those whose choice survives jitter; first those that reach a `local` expert, and among
    them those on which the `rival` routing chooses otherwise.
    """
    generator = torch.Generator().manual_seed(0)
    rows = tokens * CANDIDATES_PER_TOKEN
    spread = torch.linspace(0, num_experts - 1, 2 * routing.top_k).long()
    pool = torch.cat([spread, local[:2]]).unique()
    order = torch.rand(rows, len(pool), generator=generator).argsort(1)
    logits = BACKGROUND + torch.rand(rows, num_experts, generator=generator) / 2
    logits[:, pool] = torch.linspace(2.0, -2.0, len(pool))[order]
    logits = logits.bfloat16().float()  # exact in every dtype that a gate may have

    chosen = choices(logits, routing)
    firm = torch.ones(rows, dtype=torch.bool)
    for jittered_logits, jittered in _jitters(logits, routing, generator):
        firm &= (choices(jittered_logits, jittered) == chosen).all(1)
    if not firm.any():
        raise Unmeasurable("its bias leaves the choice of experts to rounding")
    merit = 2 * torch.isin(chosen, local).any(1) + (choices(logits, rival) != chosen).any(1)
    best = torch.where(firm)[0][merit[firm].argsort(descending=True, stable=True)]
    return logits[best[torch.arange(tokens) % len(best)]]


def only_chosen(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Logits that leave a kernel no experts but the reference's to choose.

    Also what each token's output must be multiplied by, to be that of the original logits.
    """
    weights, ids = reference.grouped_topk(logits, routing)
    forced = torch.full_like(logits, 8 * BACKGROUND).scatter(
        1, ids.long(), logits.gather(1, ids.long())
    )
    unchanged = (choices(forced, routing) == choices(logits, routing)).all(1, keepdim=True)
    forced = forced.where(unchanged, logits)  # a large bias can outweigh any logit
    return forced, weights.sum(1) / reference.grouped_topk(forced, routing)[0].sum(1)


def choices(logits: Tensor, routing: Routing) -> Tensor:
    return reference.grouped_topk(logits, routing)[1].sort(1).values.long()


def _jitters(
    logits: Tensor, routing: Routing, generator: torch.Generator
) -> list[tuple[Tensor, Routing]]:
    bias = routing.e_score_correction_bias
    cases = []
    if bias is not None:  # some kernels take the bias in bfloat16
        cases.append((logits, replace(routing, e_score_correction_bias=bias.bfloat16())))
    for _ in range(JITTERS):
        signs = torch.randn(logits.shape[1], generator=generator).sign()
        for step in (signs, -signs):
            moved = None if bias is None else bias + BIAS_JITTER * step
            jittered = replace(routing, e_score_correction_bias=moved)
            cases.append((logits + LOGIT_JITTER * step, jittered))
    return cases
