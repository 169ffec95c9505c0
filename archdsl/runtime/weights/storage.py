"""Gives a checkpoint's layers the form that the model's have, where they are stored in another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch

from archdsl.runtime.weights import conventions
from archdsl.runtime.weights.agreement import same_names
from archdsl.runtime.weights.layers import Entry, Layer, Path, squeezed
from archdsl.runtime.weights.modules import jobs


def restated(theirs: list[Layer], ours: list[Layer]) -> list[Layer]:
    """The same values, as views: matrices the right way round, and each layer by itself."""
    if _is_transposed(theirs) and not _is_transposed(ours):
        theirs = [_turned(layer) for layer in theirs]
    if same_names([layer for layer in ours if not layer.fresh], theirs):
        return theirs
    return _affine_pairs(_apart(theirs, ours), ours)


def _last(layer: Layer) -> str:
    return layer.path[-1] if layer.path else ""


def _is_transposed(layers: list[Layer]) -> bool:
    """The layers that widen show it, and the square ones beside them are stored alike."""
    shapes = (x.main.tensor.shape for x in layers if _last(x) in conventions.WIDENING)
    return any(len(shape) == 2 and shape[0] < shape[1] for shape in shapes)


def _turned(layer: Layer) -> Layer:
    weight = layer.main
    if _last(layer) not in conventions.TRANSPOSED or weight.tensor.dim() != 2:
        return layer
    turned = Entry(weight.key, weight.tensor.detach().T, weight.origin, "transposed")
    return replace(layer, entries=layer.entries | {"weight": turned})


def _apart(theirs: list[Layer], ours: list[Layer]) -> list[Layer]:
    """Splits `qkv` and the like, unless the model has them together too."""
    if not any(_last(layer) in conventions.TOGETHER for layer in theirs):
        return theirs
    our_jobs = jobs(ours)
    widths: dict[str, list[tuple[int, int]]] = {}
    for layer, job in our_jobs.items():
        if layer.main.tensor.dim() > 1:
            rows, columns = layer.main.tensor.shape[:2]
            widths.setdefault(job, []).append((rows, columns))
    sizes = {layer.size for layer in ours}
    by_path = {layer.path: layer for layer in theirs}
    result: list[Layer] = []
    for layer in theirs:
        names = conventions.TOGETHER.get(_last(layer), ())
        wanted = bool(names) and (names[0] in widths or layer.size not in sizes)
        parts = list(_parts(layer, names, widths)) if wanted else []
        if parts and "weight" not in layer.entries:
            # nn.MultiheadAttention with keys of another width: three weights and one bias.
            owners = [by_path.get((*layer.path[:-1], f"{name[0]}_proj")) for name in names]
            if all(owners):
                for owner, part in zip(filter(None, owners), parts, strict=True):
                    owner.entries.update(part.entries)
                continue
        result += parts if parts and not any(x.path in by_path for x in parts) else [layer]
    return result


def _parts(
    layer: Layer, names: tuple[str, ...], widths: dict[str, list[tuple[int, int]]]
) -> Iterator[Layer]:
    """Equal parts, or those of the model's layers where it has fewer key heads."""
    shape = layer.main.tensor.shape
    # A 1-D convolution of this name is a diffusion U-Net's, whose channels go by heads.
    if len(shape) not in (1, 2, 4) or not layer.entries.keys() <= {"weight", "bias"}:
        return
    if any(entry.tensor.shape[:1] != shape[:1] for entry in layer.entries.values()):
        return
    known = {
        tuple(rows for rows, _ in group)
        for group in zip(*(widths.get(name, []) for name in names), strict=False)
        if sum(rows for rows, _ in group) == shape[0] and shape[1:2] in ((), group[0][1:])
    }
    counts = known.pop() if len(known) == 1 else (shape[0] // len(names),) * len(names)
    if sum(counts) != shape[0]:
        return
    for n, name in enumerate(names):
        entries = {
            role: Entry(e.key, e.tensor.detach().split(list(counts))[n], e.origin, f"its {name}")
            for role, e in layer.entries.items()
        }
        yield Layer((*layer.path[:-1], name), entries, scattered=layer.scattered)


def _affine_pairs(theirs: list[Layer], ours: list[Layer]) -> list[Layer]:
    """A scale and a shift are two layers if the model has them as two parameters, and else one."""
    scales = Counter(layer.main.tensor.numel() for layer in ours if layer.is_scale)
    affine, held = (
        Counter(x.main.tensor.numel() for x in side if _is_affine(x)) for side in (ours, theirs)
    )
    by_path = {layer.path: layer for layer in theirs}
    joined: set[Path] = set()
    result: list[Layer] = []
    for layer in theirs:
        count, home = layer.main.tensor.numel(), layer.path[:-1]
        if scales[count] > 1 and held[count] >= affine[count]:
            if _is_affine(layer) and (
                count not in affine
                or (_last(layer) in conventions.AFFINE_NORMS and held[count] > affine[count])
            ):
                for name, role in zip(conventions.AFFINE, ("weight", "bias"), strict=True):
                    entries = {"weight": layer.entries[role]}
                    result.append(Layer((*layer.path, name), entries, scattered=layer.scattered))
                continue
        elif _last(layer) in conventions.AFFINE and count in affine and home not in by_path:
            gamma, beta = (by_path.get((*home, name)) for name in conventions.AFFINE)
            if gamma and beta and gamma.is_scale and beta.is_scale:
                if home not in joined:
                    result.append(Layer(home, {"weight": gamma.main, "bias": beta.main}))
                joined.add(home)
                continue
        result.append(layer)
    return result


def _is_affine(layer: Layer) -> bool:
    if layer.entries.keys() != {"weight", "bias"}:
        return False
    weight: torch.Tensor = layer.main.tensor
    return len(squeezed(weight)) == 1 and weight.shape == layer.entries["bias"].tensor.shape
