"""A default module beside its plain form, driven alike and compared in float64."""

import torch

import archdsl

PYRAMID = """
block unit(width) {
  residual(shortcut = pool_pad) {
    bn -> conv(width, 3, bias = false) -> bn -> relu -> conv(width, 1)
  }
}
network Net {
  input 3x8x8
  stem: conv(5, 3)
  body: unit(7) -> unit(10)
  pooled: global_avg_pool -> flatten
  %s
}
"""
SPECS = {
    "pyramid": PYRAMID % "head: linear(4)",
    "dropout": PYRAMID % "drop: dropout(0.5)\nhead: linear(4)",
    "heads": PYRAMID % "head: linear(4)\nside: pooled -> linear(3)\noutput head, side",
    "chained": PYRAMID % "head: linear(4)\noutput pooled, head",
    "dense": """
        block layer() { dense { bn -> relu -> conv(6, 1) -> bn -> relu -> conv(4, 3) } }
        network Net {
          input 3x8x8
          stem: conv(5, 3)
          stage body: 3 x layer
          transition: bn -> relu -> conv(8, 1) -> avg_pool(2)
          pooled: global_avg_pool -> flatten
          head: linear(4)
        }
    """,
}


def build(kind):
    """A small network from above, or a shipped one."""
    return archdsl.parse(SPECS[kind]) if kind in SPECS else archdsl.load(kind)


def outputs_of(result):
    return result if isinstance(result, tuple) else (result,)


def loss_of(result):
    return sum(y.sin().sum() for y in outputs_of(result))


def train_step(model, x):
    result = model(x)
    loss_of(result).backward()
    return result


class Pair:
    def __init__(self, device, kind="pyramid", dtype=torch.float64):
        torch.manual_seed(0)
        self.device, self.dtype, self.seed = device, dtype, 0
        self.net = build(kind)
        self.fast = self.net.to_torch().to(device, dtype)
        self.plain = self.net.to_torch(plain=True).to(device, dtype)
        with torch.no_grad():
            for parameter in self.plain.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.1 / parameter[0].numel() ** 0.5)
        self.fast.load_state_dict(self.plain.state_dict())

    def each(self, change):
        for model in (self.fast, self.plain):
            torch.manual_seed(self.seed)
            change(model)

    def check(self, step=train_step, times=1, shape=(4, 3, 8, 8), **tolerance):
        """Run `step(model, x)` on both; results, gradients and state must agree. Then learn."""
        tolerance = tolerance or {"rtol": 1e-7, "atol": 1e-8}
        for _ in range(times):
            self.seed += 1
            seen = []
            for model in (self.fast, self.plain):
                torch.manual_seed(self.seed)
                model.zero_grad()
                result = step(model, torch.randn(shape, device=self.device, dtype=self.dtype))
                grads = {name: p.grad for name, p in model.named_parameters()}
                seen.append((result, grads, model.state_dict(), torch.rand(2, device=self.device)))
            torch.testing.assert_close(*seen, **tolerance)
            for ours, theirs in zip(self.fast.parameters(), self.plain.parameters(), strict=True):
                if theirs.grad is not None:
                    theirs.data.sub_(theirs.grad.sign(), alpha=0.01 / theirs[0].numel())
                    ours.data.copy_(theirs.data)
        return self

    def warm(self, step=train_step, **options):
        return self.check(step, times=5, **options)
