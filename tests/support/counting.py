"""Counts taken from a running module, by torch and not by archdsl."""

import torch
from torch.utils.flop_counter import FlopCounterMode


def measure(model, *inputs):
    """(output, parameters, MACs for one sample) of a module in evaluation mode."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        output = model.eval()(*inputs)
    macs = counter.get_total_flops() // 2 // len(inputs[0])
    return output, sum(p.numel() for p in model.parameters()), macs


def shapes(output):
    if isinstance(output, tuple):
        return tuple(map(shapes, output))
    return tuple(output.shape[1:])


def kept_bytes(model, batch):
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(batch)
    return sum(storage.nbytes() for storage in storages.values())
