"""Python names for a spec's names. Whatever a label is, its name here is safe and unique."""

from __future__ import annotations

import builtins
import keyword
import unicodedata
from collections.abc import Container

# The public attributes of nn.Module and nn.Sequential, which a submodule must not hide.
MODULE_ATTRIBUTES = frozenset(
    """T_destination add_module append apply bfloat16 buffers call_super_init children compile cpu
    cuda double dump_patches eval extend extra_repr float forward get_buffer get_extra_state
    get_parameter get_submodule half insert ipu load_state_dict modules mtia named_buffers
    named_children named_modules named_parameters parameters pop register_backward_hook
    register_buffer register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook register_load_state_dict_post_hook
    register_load_state_dict_pre_hook register_module register_parameter
    register_state_dict_post_hook register_state_dict_pre_hook requires_grad_ set_extra_state
    set_submodule share_memory smart_apply state_dict to to_empty train training type xpu
    zero_grad""".split()  # noqa: SIM905
)
GLOBALS = frozenset({*vars(builtins), "torch", "nn", "F", "self", "speed_up"})


class Names:
    """Hands out identifiers that differ from each other and from the reserved ones."""

    def __init__(self, reserved: Container[str]) -> None:
        self._reserved = reserved
        self._taken: set[str] = set()
        self._counts: dict[str, int] = {}

    def take(self, wanted: str) -> str:
        # Python folds identifiers with NFKC, so two labels could otherwise be one attribute.
        base = (wanted if wanted.isascii() else unicodedata.normalize("NFKC", wanted)).replace(
            ".", "_"
        )
        if not base.isidentifier():
            base = f"unit{base}" if base.isascii() and base.isdigit() else "layer"
        if base.startswith("_"):  # Private to nn.Module, or mangled by Python.
            base = f"layer{base}"
        if keyword.iskeyword(base) or base in self._reserved or base in ("l", "O", "I"):
            base += "_"
        name = base
        while name in self._taken or name in self._reserved:
            self._counts[base] = self._counts.get(base, 1) + 1
            name = f"{base}{'_' * base[-1].isdigit()}{self._counts[base]}"
        self._taken.add(name)
        return name


def camel_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_")) or "Block"
