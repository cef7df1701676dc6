"""The table and the verdict."""

from ..halves import Half
from .problems import SHOTS
from .statistics import ALPHA, POWER, Paired

# lm_eval's two ways to find the number in a reply. Testing both would raise the false alarms.
GATED, ALSO_SHOWN = "strict-match", "flexible-extract"


def pair(off: Half, on: Half, name: str = GATED) -> Paired:
    return Paired.of([row[name] for row in off.results], [row[name] for row in on.results])


def passes(paired: Paired) -> bool | None:
    """None if these problems could not have shown a drop."""
    if paired.dropped:
        return False
    return None if paired.detectable_drop() is None else True


def report(off: Half, on: Half) -> str:
    gated = pair(off, on)
    same = sum(a["reply"] == b["reply"] for a, b in zip(off.results, on.results, strict=True))
    return "\n".join(
        [
            f"GSM8K, {SHOTS}-shot, {gated.count} problems; {same} replies are identical",
            f"off: {off.server}",
            f"on:  {on.server}",
            "",
            f"{'':18}{'off':16}{'on':16}{'lost':>5}{'gained':>8}{'p':>10}",
            *(_row(name, pair(off, on, name)) for name in (GATED, ALSO_SHOWN)),
            "",
            _sensitivity(gated),
            _verdict(gated),
        ]
    )


def _row(name: str, paired: Paired) -> str:
    off, on = (f"{score:.3f} ± {paired.error(score):.3f}" for score in (paired.off, paired.on))
    return f"{name:18}{off:16}{on:16}{paired.lost:5}{paired.gained:8}{paired.p_value:10.2g}"


def _sensitivity(paired: Paired) -> str:
    if (drop := paired.detectable_drop()) is None:
        return (
            f"Too few right answers to detect any drop {POWER:.0%} of the time, even one to zero. "
            "Use more problems, or the logprobs check."
        )
    return f"These problems would detect a drop of {drop:.3f} or more, {POWER:.0%} of the time."


def _verdict(paired: Paired) -> str:
    test = f"exact one-sided McNemar test, p = {paired.p_value:.2g}, limit {ALPHA}"
    if paired.dropped:
        return f"FAILED: {GATED} fell by {paired.off - paired.on:.3f} ({test})."
    word = "PASSED" if passes(paired) else "INCONCLUSIVE"
    return f"{word}: no significant drop in {GATED} ({test})."
