"""Classes that only wire the submodules which they are given, and so serve many groups."""

from __future__ import annotations

from archdsl.backends.pytorch import printing
from archdsl.backends.pytorch.constructor import free_attributes, with_attributes
from archdsl.backends.pytorch.definitions import Definitions
from archdsl.backends.pytorch.forward import Statement
from archdsl.backends.pytorch.method import method
from archdsl.backends.pytorch.names import camel_case
from archdsl.ir.code import Call, Code, Symbolic, Text, call, keyword
from archdsl.ir.graph import Block
from archdsl.ir.terms import Term


def class_name(group: Block) -> str:
    return camel_case(group.name.rstrip("0123456789_") or "unit")


def injected(block: Block, statements: list[Statement], file: Definitions) -> Code:
    """Adds the group's class to the file, and returns the code that builds it."""
    statements = [step.without_module() if step.is_plain_skip else step for step in statements]
    attributes, stored = free_attributes(statements), dict[Term, str]()
    given, own, steps = list[tuple[str, Code]](), dict[str, Code](), []
    for step in statements:
        given += step.before
        steps.append(with_attributes(step, attributes, stored, given))
        if step.builder and _is_fixed(step):
            own[step.attribute] = step.builder
        elif step.builder:
            given.append((step.attribute, step.builder))
    declared, values, arguments = _parameters(given, file)
    values |= own
    lines = []
    if values:
        lines += printing.statement(Call("__init__", (Text("self"), *declared)), 1, "def ", ":")
        lines.append(f"{printing.INDENT * 2}super().__init__()")
        for attribute, code in values.items():
            lines += printing.statement(code, 2, f"self.{attribute} = ")
        lines.append("")
    lines += method(block, steps, file.locals())
    codes = [*[step.code for step in steps], *values.values()]
    uses = {function for code in codes for function in printing.functions(code)}
    return Call(file.add_class(class_name(block), lines, uses), tuple(arguments))


def _parameters(
    given: list[tuple[str, Code]], file: Definitions
) -> tuple[list[Code], dict[str, Code], list[Code]]:
    """As the constructor declares them, as it assigns them, and as its caller passes them."""
    names, declared, values, arguments = file.locals(), list[Code](), dict[str, Code](), []
    for attribute, code in given:
        name = names.take(attribute)
        if len(given) == 1 and isinstance(code, Call) and code.function == "Parallel":
            values[attribute] = call(code.function, Text(f"*{name}"))
            return [Text(f"*{name}: nn.Module")], values, [*code.arguments]
        kind = code.kind.__name__ if isinstance(code, Symbolic) else "nn.Module"
        declared.append(Text(f"{name}: {kind}"))
        values[attribute] = Text(name)
        arguments.append(keyword(name, code) if len(given) > 1 else code)
    return declared, values, arguments


def _is_fixed(step: Statement) -> bool:
    """Whether it is an activation that the class can build, so that it need not be passed."""
    is_constant = step.builder is not None and not any(printing.leaves(step.builder))
    return step.category == "activation" and not step.node.params and is_constant
