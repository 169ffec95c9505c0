"""`explain`: what the engine did with a module's last call, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

from archdsl.diagnostics import ArchError
from archdsl.engine.attach import is_sped_up, runner_of
from archdsl.engine.graph import Node, TorchCall
from archdsl.engine.operations.fused import FusedUnit
from archdsl.engine.operations.unit import Unit
from archdsl.engine.plan import Plan
from archdsl.engine.runner import Planned, Runner

_MOST_NAMED = 8


def explain(model: nn.Module) -> str:
    """What ran fused in the last call of `model`, what did not, and why.

    A call under `torch.compile` never reaches the engine, and does not count.
    """
    if not isinstance(model, nn.Module):
        raise ArchError(f"explain takes a torch module, not {type(model).__name__}")
    name = type(model).__name__
    if not any(is_sped_up(type(module)) or runner_of(module) for module in model.modules()):
        return f"{name} runs as plain PyTorch. archdsl.speed_up(model) hands it to the engine."
    if lines := list(_module(name, "", model, None)):
        return "\n".join(lines)
    if "forward" in vars(model):
        return (
            f"{name} runs as plain PyTorch, because its own `forward` attribute hides the engine."
        )
    return f"{name} has not run on the engine yet. Its first call with each shape makes a plan."


def _module(title: str, path: str, module: nn.Module, runner: Runner | None) -> Iterator[str]:
    runner = runner if runner and runner.last else runner_of(module)
    if runner is None or runner.last is None:
        yield from _inside(path, module, None)
    elif isinstance(last := runner.last, Planned):
        yield from _plan(title, last.plan, runner.replayer.status if last.replays else "")
    else:
        yield f"{title} runs as plain PyTorch, because {last.reason}."
        yield from _inside(path, module, runner) if last.splits else ()


def _inside(path: str, module: nn.Module, runner: Runner | None) -> Iterator[str]:
    for name, child in module.named_children():
        if runner and child in runner.parts:
            if (part := runner.parts[child].runner).last:
                yield from _module(path + name, f"{path}{name}.", child, part)
        elif runner_of(child):
            yield from _module(path + name, f"{path}{name}.", child, None)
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
    if isinstance(unit, FusedUnit) and unit.failed:
        remarks.append("in parts because the fused kernel failed its check")
    remarks += ["reading the shared buffer"] * bool(unit.chain)
    remarks += ["its input computed again in backward"] * bool(unit.maker)
    return unit.label + "".join(f", {remark}" for remark in dict.fromkeys(remarks))
