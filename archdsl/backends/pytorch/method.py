"""A `forward` method with its signature."""

from __future__ import annotations

from collections.abc import Sequence

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.forward import Body, Statement
from archdsl.backends.pytorch.names import Names
from archdsl.backends.pytorch.printing import INDENT
from archdsl.backends.pytorch.streams import listed_inputs, listed_outputs
from archdsl.ir.code import Call, Text
from archdsl.ir.graph import Block


def method(
    block: Block,
    steps: list[Statement],
    names: Names,
    others: Sequence[str] | None = None,
    optional: Sequence[bool] = (),
) -> list[str]:
    """`others` names a network's inputs after the first."""
    taken, given = listed_inputs(block), listed_outputs(block)
    others = _input_names(block) if others is None else others
    inputs = [names.take(name) for name in ("xs" if taken else "x", *others)]
    declared = [Text("self")]
    for place, (name, kind) in enumerate(zip(inputs, _types(block.inputs, taken), strict=True)):
        ending = " | None = None" if optional and optional[place] else ""
        declared.append(Text(f"{name}: {kind}{ending}"))
    results = _types(block.outputs, given)
    result = f"tuple[{', '.join(results)}]" if len(results) > 1 else results[0]
    head = printing.statement(Call("forward", tuple(declared)), 1, "def ", f" -> {result}:")
    if len(head[-1]) > printing.WIDTH:
        items = [f"{INDENT * 2}{kind}," for kind in results]
        head[-1:] = [f"{INDENT}) -> tuple[", *items, f"{INDENT}]:"]
    return head + Body(block, steps, inputs, names).lines


def _types(tensors: tuple[int, ...], listed: int) -> list[str]:
    return ["list[torch.Tensor]"] * bool(listed) + ["torch.Tensor"] * (len(tensors) - listed)


def _input_names(block: Block) -> list[str]:
    """For those after the first: the parameter that brings or takes each, or else its label."""
    names = [_input_name(block, tensor) for tensor in block.inputs[listed_inputs(block) or 1 :]]
    stems = [name.rstrip("0123456789_") or name for name in names]
    return stems if len(set(stems)) == len(stems) else names


def _input_name(block: Block, tensor: int) -> str:
    label = block.ports.names.get(tensor, "")
    if block.derivation:
        entered = block.derivation.entered[(block.draft or block).inputs.index(tensor) - 1]
        label = entered.name or label
    elif tensor in block.ports.takes:
        label = f"stream{block.ports.takes.index(tensor)}"
    else:
        for node in block.nodes:
            if isinstance(inner := node.target, Block) and tensor in node.inputs[1:]:
                own = inner.inputs[node.inputs.index(tensor, 1)]
                label = _input_name(inner, own) if own not in inner.ports.takes else label
                break
    name = label.rpartition(".")[2].replace("[", "").replace("]", "")
    return name if name not in ("", "input") else "other"
