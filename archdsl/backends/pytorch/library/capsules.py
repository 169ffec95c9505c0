"""Capsule layers. Capsules are batch × count × size."""

import torch
from torch import nn


def to_capsules(x: torch.Tensor, size: int) -> torch.Tensor:
    """A capsule is `size` channels at one position, never neighbouring pixels."""
    return torch.unflatten(x, 1, (-1, size)).movedim(2, -1).flatten(1, -2)


def squash(x: torch.Tensor) -> torch.Tensor:
    # In this form both the value and the gradient are finite at zero.
    length: torch.Tensor = torch.linalg.vector_norm(x, dim=[-1], keepdim=True)
    return x * (length / (1 + length * length))


class Routing(nn.Module):
    """Dynamic routing by agreement. Gradients flow through every iteration."""

    def __init__(
        self,
        in_count: int,
        in_size: int,
        count: int,
        size: int,
        iterations: int = 3,
        std: float = 0.01,
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.weight = nn.Parameter(std * torch.randn(count, in_count, size, in_size))

    def route(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The output capsules, and the last couplings as batch × outputs × inputs."""
        votes = torch.einsum("oisd,bid->bois", self.weight, x).contiguous()
        logits = torch.zeros_like(votes[..., 0])
        couplings = logits.softmax(dim=1)
        outputs = squash((couplings.unsqueeze(2) @ votes).squeeze(2))
        for _ in range(self.iterations - 1):
            logits = logits + (outputs.unsqueeze(2) @ votes.transpose(2, 3)).squeeze(2)
            couplings = logits.softmax(dim=1)
            outputs = squash((couplings.unsqueeze(2) @ votes).squeeze(2))
        return outputs, couplings

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.route(x)[0]


def one_hot(index: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(like).scatter(1, index.long().unsqueeze(1), 1.0)


@torch.fx.wrap
def mask_capsules(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
    """`keep` is one-hot, or one class index a sample."""
    if keep.dim() == 1:
        keep = one_hot(keep, x[..., 0])
    return x * keep.unsqueeze(-1).to(x.dtype)
