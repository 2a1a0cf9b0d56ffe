"""A nest's plan, and a move between two, as the trial log and the report tell them."""

import re
from collections.abc import Iterator, Sequence

from tvm import tirx

from .affine import Loop, expression, key
from .arrangement import NO_LANES, Arrangement, Rules
from .options import NestPlan
from .stages import Nest, Part, Stage


def changes(stage: Stage, old: Arrangement, new: Arrangement) -> Iterator[str]:
    for (name, before), after in zip(
        _fields(stage, old).items(), _fields(stage, new).values(), strict=True
    ):
        if before != after:
            yield f"{name} of {stage.name}: {before} to {after}"


def sentences(nest: Nest, plan: NestPlan) -> list[str]:
    """One for each loop around several stages, and for each stage."""
    return list(_sentences(nest.parts, dict(zip(nest.stages, plan, strict=True))))


def outline(nest: Nest, plan: NestPlan) -> list[str]:
    """Its loops, a line each."""
    return list(_outline(nest.parts, dict(zip(nest.stages, plan, strict=True)), ""))


def _outline(parts: Sequence[Part], plans: dict[Stage, Arrangement], indent: str) -> Iterator[str]:
    for part in parts:
        if not isinstance(part, Stage):
            yield f"{indent}for {part.loop.name} in {_range(part.loop)}:"
            yield from _outline(part.parts, plans, indent + "  ")
            continue
        plan, lines = plans[part], []
        for level, at in enumerate(plan.order):
            loop, size = part.loops[at], plan.tile[at]
            steps = f", {size} at a time" * (size > 1)
            remark = "  # shared among the cores" * (plan.is_shared and level == 0)
            lines.append(f"for {loop.name} in {_own_range(part, loop)}{steps}:{remark}")
        rows = [at for at in plan.order if plan.tile[at] > 1 and at != plan.lanes]
        lines += [f"for each of these {part.loops[at].name}:  # written out" for at in rows]
        if plan.lanes != NO_LANES:
            lines.append(f"for each of these {part.loops[plan.lanes].name}:  # in vectors")
        lines += [f"if {_bare(expression(form))} >= 0:" for form in part.constraints]
        yield from (indent + "  " * depth + line for depth, line in enumerate(lines))
        for statement in part.statements:
            place, value = (_bare(x) for x in (statement.place, statement.value))
            tests = "".join(f"if {_bare(x)}: " for x in statement.conditions)
            yield f"{indent}{'  ' * len(lines)}{tests}{place} = {value}"


def _own_range(stage: Stage, loop: Loop) -> str:
    """Over all steps of the other loops, since it may have moved outside them."""
    own = stage.ranges[key(loop)]
    return f"range({own[0]}, {own[1] + 1})" if own else _range(loop)


def _range(loop: Loop) -> str:
    return f"range({_bare(loop.start)}, {_bare(loop.end)})"


def _bare(value: tirx.Expr) -> str:
    """As TVM prints it, without the types of its numbers."""
    text = str(value).splitlines()[-1]
    text = re.sub(r"T\.(?:u?int|float)\d+\(([-\w.]+)\)", r"\1", text).replace("[()]", "")
    return re.sub(r'T\.Cast\("int\d+", (\w+)\)', r"\1", text)


def _sentences(parts: Sequence[Part], plans: dict[Stage, Arrangement]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, Stage):
            yield f"{part.name}: {'; '.join(_facts(part, plans[part])) or 'it runs as written'}."
            continue
        if part.carries:
            yield f"The loop {part.loop.name} stays in order, as its steps pass on {part.carries}."
        yield from _sentences(part.parts, plans)


def _facts(stage: Stage, plan: Arrangement) -> Iterator[str]:
    rules, names = Rules(stage), [loop.name for loop in stage.loops]
    if len(names) > 1:
        yield f"its loops nest as {_fields(stage, plan)['order']}"
    if sizes := [f"{n} of {name}" for name, n in zip(names, plan.tile, strict=True) if n > 1]:
        yield f"a tile has {' by '.join(sizes)}"
    if plan.lanes != NO_LANES:
        yield f"vectors run along {names[plan.lanes]}"
    if kept := rules.kept(plan)[1]:
        yield f"{', '.join(str(x.tensor.name) for x in kept)} stays in registers"
    if plan.copies:
        copied = dict.fromkeys(str(load.source.name) for _, load in rules.copied(plan))
        yield f"{', '.join(copied)} is copied in panels"
    if plan.is_shared:
        yield f"the cores share {names[plan.order[0]]}"


def _fields(stage: Stage, plan: Arrangement) -> dict[str, str]:
    names = [loop.name for loop in stage.loops]
    return {
        "order": " ".join(names[at] for at in plan.order),
        "tile": "x".join(map(str, plan.tile)),
        "vector": "none" if plan.lanes == NO_LANES else names[plan.lanes],
        "copies": "yes" if plan.copies else "no",
        "threads": "all" if plan.is_shared else "one",
    }
