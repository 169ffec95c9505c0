"""Listings made from a spec's own graph, as a perfect trace of its module would give them."""

from torch import nn

from archdsl.capture import Scope
from archdsl.importer.listing import Listing, Step, Stored, Tensor
from archdsl.ir.graph import Block
from archdsl.ir.unfold import open_all, unfold


def listing_of(network):
    graph = network.ir
    view = unfold(graph.root, open_all)
    tensors = [Tensor(shape) for shape in view.shapes]
    root, scopes, classes = Scope("", nn.Module(), None), {}, {}

    def scope_of(node):
        if node is None:
            return root
        if node.name not in scopes:
            target, module = node.target, nn.Sequential()
            if not isinstance(target, Block) or target.kind == "block":
                name = target.name.title().replace("_", "") + "Unit"
                module = classes.setdefault(name, type(name, (nn.Module,), {}))()
            scopes[node.name] = Scope(node.name, module, scope_of(node.within))
        return scopes[node.name]

    steps = []
    for node in view.nodes:
        inputs, outputs = (tuple(tensors[t] for t in end) for end in (node.inputs, node.outputs))
        home = node.weights.name if node.weights else node.name
        names = node.target.weights(*[tensor.shape for tensor in inputs])
        weights = {name: Stored(f"{home}.{name}") for name in names}
        scope = scope_of(node if weights else node.within)
        steps.append(Step(node.target, inputs, outputs, scope, weights))
    return Listing(
        graph.name,
        {name: tensors[t] for name, t in zip(graph.input_names, view.inputs, strict=True)},
        steps,
        {name: tensors[t] for name, t in zip(graph.output_names, view.outputs, strict=True)},
    )
