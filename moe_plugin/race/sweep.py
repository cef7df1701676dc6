"""Finding the fastest tiles for one token count."""

import dataclasses
import math
import time
from functools import partial

from moe_kernels import tiles
from moe_kernels.tiles import Plan
from moe_plugin.race import timing
from moe_plugin.race.journal import Journal, Result
from moe_plugin.race.speed import MARGIN
from moe_plugin.race.workload import Case


def sweep(case: Case, journal: Journal, deadline: float = math.inf) -> Result:
    """Check and time the candidates that fit before `deadline`, and record the outcome.

    It has "rule_us" and "tuned_us", "tuning" (None if the rule's plan stands), the number of plans
    "tried", and why each of the "rejected" was. If the rule's own plan fails, it is that error.
    """
    workload, tokens = case.workload, case.tokens
    cell = (workload.layer.label, workload.layer.name, tokens)
    if done := journal.results.get(("sweep", *cell)):
        return done

    def measure(plan: Plan, stage: str = "plan") -> Result:
        work = partial(case.measure, workload.ours(plan, tokens), ours=True)
        return journal.attempt((stage, *cell, repr(plan)), work, suspect=f"{cell[:2]} {plan}")

    plans = tiles.candidates(workload.layer, tokens, tiles.machine_of(workload.device))
    rule, step = plans[0], max(timing.cores(), 4)
    results = {rule: measure(rule)}
    if "us" not in results[rule]:
        return journal.record(("sweep", *cell), results[rule])
    for start in range(1, len(plans), step):
        if time.time() > deadline:
            break
        some = plans[start : start + step]
        timing.compile_together(partial(workload.ours(p, tokens), case.batches[0]) for p in some)
        results |= {plan: measure(plan) for plan in some}

    def times() -> dict[Plan, float]:
        return {plan: result["us"] for plan, result in results.items() if "us" in result}

    together = combine(rule, times())
    results[together] = measure(together)
    best = min(times(), key=times().__getitem__)
    # The least of many noisy times is too low, so the winner is timed afresh, beside the rule.
    rule_us = (results[rule] | measure(rule, "final"))["us"]
    best_us = measure(best, "final").get("us", math.inf)
    gains = best_us < (1 - MARGIN) * rule_us  # less is not worth another kernel to compile
    outcome = {
        "rule_us": rule_us,
        "tuned_us": best_us if gains else rule_us,
        "tuning": tiles.dump_tuning([(tokens, tokens, best)]) if gains else None,
        "tried": len(results),
        "rejected": {
            repr(p): result["error"] for p, result in results.items() if "error" in result
        },
    }
    return journal.record(("sweep", *cell), outcome)


def combine(rule: Plan, times: dict[Plan, float]) -> Plan:
    """`rule` with the best value of each field, judged by the plans that change only that."""
    best = {}
    for name in (field.name for field in dataclasses.fields(Plan) if field.name != "path"):
        usual = {name: getattr(rule, name)}
        rivals = [plan for plan in times if dataclasses.replace(plan, **usual) == rule]
        best[name] = getattr(min(rivals, key=times.__getitem__), name)
    return dataclasses.replace(rule, **best)
