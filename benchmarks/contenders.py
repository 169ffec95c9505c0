"""Each way of running a network, as a step that can be timed.

All contenders of a case get the same input, precision and threads. A training step is the
forward pass, a loss, the backward pass and an SGD update.
"""

import io
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from networks import Network

import archdsl

COMPILED = ("compile", "reduce_overhead")
NAMES = ("ours", "stock", "channels_last", "memory_efficient", *COMPILED, "onnxruntime", "plain")


class Unavailable(Exception):
    """This contender does not exist for this case."""


@dataclass
class Case:
    network: Network
    training: bool
    batch: int
    device: str
    precision: str

    def __post_init__(self):
        self.net = self.network.load()
        torch.manual_seed(0)
        self.x = torch.randn(self.batch, *self.net.input_shape, device=self.device)

    def autocast(self):
        on = self.precision == "bf16"
        return torch.autocast(self.device, torch.bfloat16) if on else nullcontext()


@dataclass
class Contender:
    step: Callable[..., object]
    """Runs one step. In training it takes a function to call between forward and backward."""
    preparation: float
    """Seconds from having a module to being able to call it."""
    reference: Callable[[], object] | None = None
    """Gives what the step should give."""


def _module(name, case):
    network = case.network
    if name == "memory_efficient":
        if not (case.training and network.memory_efficient):
            raise Unavailable
        model = network.memory_efficient()
    elif name == "ours":
        model = case.net.to_torch()
    elif name == "plain" or network.stock is None:
        model = case.net.to_torch(plain=True)
    else:
        model = network.stock()
    count = sum(weight.numel() for weight in model.parameters())
    if count != case.net.params:
        raise SystemExit(f"{network.name}: {name} has {count} parameters, not {case.net.params}")
    return model.to(case.device)


def _calibrated(model, x):
    """In evaluation mode with real statistics; fresh ones would drive values to extremes."""
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(torch.randn(2, *x.shape[1:], device=x.device))
    return model.eval()


def _loss(outputs):
    first, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    labels = torch.zeros_like(first[:, 0], dtype=torch.long)
    return sum((other.square().mean() for other in others), F.cross_entropy(first, labels))


def _training_step(model, x, case):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9)
    # Its momentum exists from here on, and so is no part of a step's memory.
    for weight in model.parameters():
        optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)

    def step(before_backward=lambda: None):
        with case.autocast():
            loss = _loss(model(x))
        before_backward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _inference_step(model, x, case):
    def step():
        with torch.no_grad(), case.autocast():
            return model(x)

    return step


def _onnxruntime_step(model, x):
    import onnxruntime

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The TorchScript exporter takes a tenth of the time; the fixed batch favours the peer.
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise keep spinning through the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(file.getvalue(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x.numpy()})


def prepare(name, case):
    if name == "onnxruntime" and (
        case.training or (case.device, case.precision) != ("cpu", "fp32")
    ):
        raise Unavailable
    if name == "reduce_overhead" and case.device != "cuda":
        raise Unavailable
    model, x, reference = _module(name, case), case.x, None
    if not case.training:
        model = _calibrated(model, x)
    started = time.perf_counter()
    if name == "onnxruntime":
        step = _onnxruntime_step(model, x)
        return Contender(step, time.perf_counter() - started)
    # On a GPU the compiler gets channels-last too: it declines that layout for narrow networks.
    if name == "channels_last" or (name in COMPILED and case.device == "cuda"):
        model = model.to(memory_format=torch.channels_last)
        x = x.contiguous(memory_format=torch.channels_last)
    if name in COMPILED:
        # Frozen weights let it fold batch norms and pack convolutions, as a deployment would.
        options = {"freezing": not case.training, "triton.cudagraphs": name == "reduce_overhead"}
        model = torch.compile(model, options=options)
    elif name == "ours" and not case.training:
        reference = _inference_step(model, x, case)
        model = archdsl.optimize(model)
    preparation = time.perf_counter() - started
    step = (_training_step if case.training else _inference_step)(model, x, case)
    if name in COMPILED and not case.training:
        step = torch._inductor.config.patch(freezing=True)(step)
    return Contender(step, preparation, reference)
