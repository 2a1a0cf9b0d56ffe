"""What runs where, and why, as text."""

from .plan import Plan


class Report(str):
    """A prompt shows it as it is printed."""

    def __repr__(self) -> str:
        return str(self)


def headline(plan: Plan, peer: str) -> str:
    compiled = [stage for stage in plan.stages if stage.is_compiled]
    if not compiled:
        return f"{peer} runs all of it: {_printable(plan.stages[0].reasons[0])}"
    if len(plan.stages) == 1:
        return "all of it is compiled"
    ours, nodes = (sum(stage.nodes for stage in stages) for stages in (compiled, plan.stages))
    parts = f"{len(compiled)} part" + "s" * (len(compiled) > 1)
    return f"{ours} of {nodes} nodes are compiled, in {parts}, and {peer} runs the rest"


def lines_of(plan: Plan, peer: str) -> list[str]:
    lines = []
    for number, stage in enumerate(plan.stages, 1):
        who = "tvm_droplet" if stage.is_compiled else peer
        lines.append(f"{number}. {who}: {stage.nodes} node(s): {stage.operators}")
        lines += [f"   for {stage.ranges}"] if stage.ranges else []
        lines += [f"   {reason}" for reason in stage.reasons]
    if plan.least_values and plan.is_compiled:
        lines.append(
            f"{peer} is faster for calls of under {plan.least_values} values, and gets them"
        )
    if plan.padding:
        outputs = ", ".join(map(repr, plan.padding.outputs))
        lines.append(f"padding after the end of {plan.padding.mask!r} is skipped, for {outputs}")
    return list(map(_printable, lines))


def _printable(text: str) -> str:
    """It has names from the model, which must not steer a terminal."""
    return text if text.isprintable() else ascii(text)[1:-1]
