"""`explain`: what the engine did with a module's last call, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn

from archdsl.diagnostics import ArchError
from archdsl.engine.attach import is_sped_up, runner_of
from archdsl.engine.graph import Node, TorchCall
from archdsl.engine.operations.unit import Unit
from archdsl.engine.plan import Plan
from archdsl.engine.runner import Entry, Runner

_MOST_NAMED = 8


def explain(model: nn.Module) -> str:
    """What ran fused in the last call of `model`, what did not, and why."""
    if not isinstance(model, nn.Module):
        raise ArchError(f"explain takes a torch module, not {type(model).__name__}")
    name = type(model).__name__
    if not any(is_sped_up(type(module)) or runner_of(module) for module in model.modules()):
        return f"{name} runs as plain PyTorch. archdsl.speed_up(model) hands it to the engine."
    lines = list(_module(name, "", model, None))
    return "\n".join(lines) or (
        f"{name} has not run on the engine yet. The first call with each input shape makes a plan."
    )


def _module(title: str, path: str, module: nn.Module, runner: Runner | None) -> Iterator[str]:
    runner = runner if runner and runner.last else runner_of(module)
    last = runner.last if runner else None
    if runner and isinstance(last, Entry) and last.plan:
        yield from _plan(title, last.plan, runner.replayer.status if last.replays else "")
        return
    if last:
        reason = last if isinstance(last, str) else last.refusal
        yield f"{title} runs as plain PyTorch, because {reason}."
    yield from _inside(path, module, runner)


def _inside(path: str, module: nn.Module, runner: Runner | None) -> Iterator[str]:
    for name, child in module.named_children():
        part: Any = runner.parts.get(child) if runner else None
        if part or runner_of(child):
            yield from _module(path + name, f"{path}{name}.", child, part and part.runner)
        else:
            yield from _inside(f"{path}{name}.", child, runner)


def _plan(title: str, plan: Plan, replayed: str) -> Iterator[str]:
    shapes = ", ".join("×".join(map(str, value.shape)) for value in plan.graph.inputs)
    if not (plan.is_rewritten or replayed):
        yield f"{title} runs as plain PyTorch, because it has nothing that the engine speeds up."
        return
    yield f"{title} runs on the engine, for {shapes or 'no input'}. {replayed}".rstrip()
    fused = Counter(filter(None, map(_label, plan.graph.nodes)))
    width = len(str(max(fused.values(), default=0)))
    yield from (f"  {count:>{width}} × {label}" for label, count in fused.most_common())
    for inside, heading in (True, "in the engine's layout"), (False, "in plain's layout"):
        names = Counter(
            node.operation.name.strip("_")
            for node in plan.graph.nodes
            if isinstance(node.operation, TorchCall)
            and node.rewritable == inside
            and node.output.dtype.is_floating_point
        )
        if names:
            shown = [f"{n} × {name}" for name, n in names.most_common(_MOST_NAMED)]
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            yield f"  No fused form, so as written, {heading}: {', '.join(shown)}{more}"


def _label(node: Node) -> str:
    unit = node.operation
    if not isinstance(unit, Unit):
        return unit.label
    forms = [form for form in (unit.norm and unit.form, unit.layer) if form]
    remarks = [form.remark for form in forms if form.remark]
    remarks += ["reading the shared buffer"] * bool(unit.chain)
    remarks += ["its input computed again in backward"] * bool(unit.maker)
    return unit.label + "".join(f", {remark}" for remark in dict.fromkeys(remarks))
