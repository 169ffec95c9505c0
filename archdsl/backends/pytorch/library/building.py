"""What the constructors of a generated file call."""

from collections import OrderedDict
from fractions import Fraction

from torch import nn


def chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def he_init(layer: nn.Module, fan_in: bool = False) -> nn.Module:
    mode = "fan_out" if fan_in == getattr(layer, "transposed", False) else "fan_in"
    nn.init.kaiming_normal_(layer.weight, mode=mode, nonlinearity="relu")
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def normal_init(layer: nn.Module, std: float) -> nn.Module:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def truncated_normal_init(layer: nn.Module, std: float) -> nn.Module:
    nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def scale_init(norm: nn.Module, scale: float) -> nn.Module:
    nn.init.constant_(norm.weight, scale)
    return norm


def check_sizes(least: int = 1, /, **sizes: int | tuple[int, ...]) -> None:
    for name, size in sizes.items():
        for item in size if isinstance(size, tuple | list) else [size]:
            if not hasattr(item, "__index__") or item < least:
                raise ValueError(f"{name} must be whole and at least {least}: {size}")


def whole(size: float, least: int = 1) -> int:
    if size != int(size) or size < least:
        raise ValueError(f"a size must be whole and at least {least}: {float(size):g}")
    return int(size)


def round_half_up(number: float) -> int:
    return int((2 * number + 1) // 2)


def approximate(number: float | Fraction) -> float | Fraction:
    """A float to 14 digits, so that 64 ** (1 / 3) rounds down to 4."""
    return float(f"{number:.14g}") if isinstance(number, float) else Fraction(number)
