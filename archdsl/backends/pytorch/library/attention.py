"""Attention and its tables. Tokens are batch × positions × channels."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from archdsl.backends.pytorch.library.layers import add_alike


class ToTokens(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.flatten(2).transpose(1, 2).contiguous()


class ToGrid(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1).contiguous()


class PickToken(nn.Module):
    def __init__(self, place: int) -> None:
        super().__init__()
        self.place = place

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, self.place]


class TokenPReLU(nn.PReLU):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return F.prelu(input.movedim(-1, 1), self.weight).movedim(1, -1)


class Embedding(nn.Embedding):
    """Looks ids up. Given tokens, it scores every word, as a tied output layer."""

    def __init__(
        self, words: int, width: int, std: float = 0.02, pad_id: int = -1
    ) -> None:
        super().__init__(words, width, None if pad_id < 0 else pad_id)
        nn.init.normal_(self.weight, std=std)
        if pad_id >= 0:
            nn.init.zeros_(self.weight[pad_id])

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return look_up_or_score(input, self.weight, self.padding_idx)


@torch.fx.wrap
def look_up_or_score(
    x: torch.Tensor, table: torch.Tensor, pad: int | None
) -> torch.Tensor:
    return F.linear(x, table) if x.is_floating_point() else F.embedding(x, table, pad)


def truncated_table(table: nn.Module, std: float) -> nn.Module:
    weight = table.get_parameter("weight")
    nn.init.trunc_normal_(weight, 0, std, -2 * std, 2 * std)
    if (pad_id := getattr(table, "padding_idx", None)) is not None:
        nn.init.zeros_(weight[pad_id])
    return table


class ClassToken(nn.Module):
    def __init__(self, channels: int, count: int = 1, std: float = 0.02) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * torch.randn(count, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([self.weight.expand(x.shape[0], -1, -1), x], dim=1)


class Positions(nn.Module):
    def __init__(self, *shape: int, std: float = 0.02) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * torch.randn(shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return add_alike([x, self.weight[None]])


class SequencePositions(nn.Module):
    """Learned positions for a sequence of up to `length` tokens."""

    def __init__(self, length: int, channels: int, std: float = 0.02) -> None:
        super().__init__()
        self.weight = nn.Parameter(std * torch.randn(length, channels))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.weight.narrow(0, 0, x.shape[1])


@torch.fx.wrap
def rotate(x: torch.Tensor, heads: int, base: float) -> torch.Tensor:
    """Rotary positions. The angles are in float32."""
    size = x.shape[2] // heads
    places = torch.arange(x.shape[1], dtype=torch.float32, device=x.device)
    steps = torch.arange(0, size, 2, dtype=torch.float32, device=x.device)
    angles = places[:, None, None] * (1 / base ** (steps / size))
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    a, b = torch.unflatten(x, -1, (heads, 2, -1)).unbind(-2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).flatten(2)


@torch.fx.wrap
def add_sines(x: torch.Tensor, base: float, halves: bool = False) -> torch.Tensor:
    """Sinusoidal positions. The angles are in float32."""
    places = torch.arange(x.shape[1], dtype=torch.float32, device=x.device)
    steps = torch.arange(0, x.shape[2], 2, dtype=torch.float32, device=x.device)
    angles = places[:, None] / base ** (steps / x.shape[2])
    table = torch.stack([angles.sin(), angles.cos()], 1 if halves else 2)
    return x + table.flatten(1).to(x.dtype)


def split_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    """To batch × heads × tokens × size."""
    return torch.unflatten(x.flatten(1, -2), -1, (heads, -1)).transpose(1, 2)


class Attend(nn.Module):
    """Multi-head scaled dot-product attention."""

    def __init__(
        self,
        heads: int,
        key_heads: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1: {dropout}")
        self.heads, self.key_heads = heads, key_heads or heads
        self.causal, self.dropout = causal, float(dropout)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        # This raises if keys and values differ in count, which torch does not check.
        value = torch.unflatten(value.flatten(1, -2), 1, key.shape[1:-1])
        out = F.scaled_dot_product_attention(
            split_heads(query, self.heads),
            split_heads(key, self.key_heads),
            split_heads(value, self.key_heads),
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=self.causal,
            enable_gqa=self.key_heads != self.heads,
        ).transpose(1, 2)
        if mask is not None:  # The exporter sees two layouts here, one for each kernel.
            out = out.clone(memory_format=torch.contiguous_format)
        return torch.unflatten(out.flatten(2), 1, query.shape[1:-1])


@torch.fx.wrap
def as_mask(bias: torch.Tensor, query: torch.Tensor, causal: bool) -> torch.Tensor:
    """A bias on the scores. It takes in the causal mask, as torch refuses both."""
    if not bias.is_floating_point():
        raise ValueError("a score bias is added: 0.0 keeps a key, and -1e9 hides it")
    mask = (bias[:, None, None] if bias.dim() == 2 else bias).to(query.dtype)
    if causal:
        queries = query.flatten(1, -2).shape[1]
        mask = mask + mask.new_full([queries, mask.shape[3]], float("-inf")).triu(1)
    return mask


class AttendWithBias(nn.Module):
    """Attention with a bias on its scores."""

    def __init__(
        self,
        heads: int,
        key_heads: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.attend, self.causal = Attend(heads, key_heads, dropout=dropout), causal

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor,
    ) -> torch.Tensor:
        out: torch.Tensor = self.attend(
            query, key, value, as_mask(bias, query, self.causal)
        )
        return out


class RelativeBias(nn.Module):
    """A learned bias for each head and each offset between two tokens."""

    def __init__(self, heads: int, sides: tuple[int, ...], std: float = 0.02) -> None:
        super().__init__()
        self.sides = list(sides)
        offsets = math.prod(2 * side - 1 for side in sides)
        self.weight = nn.Parameter(std * torch.randn(offsets, heads))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bias = F.embedding(offset_index(x, self.sides), self.weight)
        return bias.permute(2, 0, 1).contiguous().expand(x.shape[0], -1, -1, -1)


@torch.fx.wrap
def offset_index(x: torch.Tensor, sides: list[int]) -> torch.Tensor:
    """For each pair of tokens, its row in a table of the offsets within `sides`."""
    place, middle = torch.zeros(1, dtype=torch.long, device=x.device), 0
    for dim, side in enumerate(sides):
        count = x.shape[dim - len(sides) - 1]
        if count > side:
            raise ValueError(f"a relative bias for {side} tokens a side gets {count}")
        steps = torch.arange(side, device=x.device)[:count]
        place = (place[:, None] * (2 * side - 1) + steps).flatten()
        middle = middle * (2 * side - 1) + side - 1
    return place[:, None] - place + middle


class AttendInWindows(nn.Module):
    """Attention within each window. The bias is the same for all of them."""

    def __init__(
        self,
        heads: int,
        key_heads: int | None = None,
        causal: bool = False,
        dropout: float = 0.0,
        shift: tuple[int, ...] = (0, 0),
    ) -> None:
        super().__init__()
        self.attend = Attend(heads, key_heads, dropout=dropout)
        self.causal, self.shift = causal, list(shift)

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        bias: torch.Tensor | None = None,
    ) -> torch.Tensor:
        sides = len(self.shift)
        out = self.attend(
            query.flatten(0, sides),
            key.flatten(0, sides),
            value.flatten(0, sides),
            window_mask(query, key, bias, self.shift, self.causal),
        )
        return torch.unflatten(out, 0, query.shape[: sides + 1])


@torch.fx.wrap
def window_mask(
    query: torch.Tensor,
    key: torch.Tensor,
    bias: torch.Tensor | None,
    shift: list[int],
    causal: bool,
) -> torch.Tensor | None:
    """What is added to the scores, for each window of each sample."""
    sides = len(shift)
    seams = shift_mask(query, shift)
    if bias is None and (causal or seams is not None):
        keys = key.flatten(sides + 1, -2).shape[-2]
        bias = query.new_zeros([keys]).expand(query.shape[0], -1)
    if bias is None:
        return None
    windows = query.flatten(1, sides)
    mask = as_mask(bias, windows[:, 0], causal)[:, None]
    if seams is not None:
        mask = mask + seams[:, None]
    return mask.expand(-1, windows.shape[1], -1, -1, -1).flatten(0, 1)


def shift_mask(windows: torch.Tensor, shift: list[int]) -> torch.Tensor | None:
    """-100 between the tokens of a window that only the shift made neighbours."""
    if sum(shift) == 0:
        return None
    region = torch.zeros(1, 1, dtype=torch.long, device=windows.device)
    for dim, step in enumerate(shift):
        count, size = windows.shape[1 + dim], windows.shape[1 + len(shift) + dim]
        seam = count * size - step * min(count - 1, 1)
        places = torch.arange(count * size, device=windows.device)
        wrapped = (places >= seam).view(1, count, 1, size)
        region = (2 * region[:, None, :, None] + wrapped).flatten(2).flatten(0, 1)
    return -100 * (region[:, :, None] != region[:, None]).to(windows.dtype)
