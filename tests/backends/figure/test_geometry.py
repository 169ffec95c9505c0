"""Figures fit their page, nothing overlaps, and the wires are those of the graph."""

import random
from itertools import pairwise

import networkx as nx
import pytest
from support.any_spec import any_spec
from support.figures import elements, faults, size, tangled_spec

import archdsl
from archdsl.backends.figure import DIRECTIONS, draw, views
from archdsl.backends.figure.flow import every_layer, flow_of, inner_steps
from archdsl.backends.figure.gather import gather, layer_row
from archdsl.backends.figure.layout import lay_out
from archdsl.backends.figure.repeats import fold_repeats
from archdsl.backends.figure.units import Units
from archdsl.files import shipped_names
from archdsl.ir.op import Op

MANY_WIRES = {"ddpm_unet": 4000, "hrnet_w18": 2400, "retinanet_resnet50": 2000}
"""Their figures are true, but need this many pixels in place of a page's 1,600."""
SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 400))]


@pytest.mark.parametrize("name", shipped_names())
def test_a_shipped_spec_fits_one_page(name):
    graph = archdsl.load(name).ir
    for direction in DIRECTIONS:
        svg = draw(graph, direction=direction)
        assert max(size(svg)) <= MANY_WIRES.get(name, 1600)
        assert max(size(svg)) <= 3 * min(size(svg))
        assert min(float(text.get("font-size")) for text in elements(svg, "text")) >= 10
        assert faults(svg) == []


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_depth_costs_no_room(direction):
    deep, shallow = (
        size(draw(archdsl.load(f"resnet{n}").ir, direction=direction)) for n in (1202, 20)
    )
    assert deep[0] <= shallow[0] and deep[1] <= shallow[1]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet20", {}),
        ("googlenet", {"aux": True}),
        ("unet", {"padding": "valid", "input": (1, 572, 572)}),
        ("capsnet_decoder", {}),
    ],
)
def test_every_view_of_a_family_is_clean(name, arguments):
    assert_clean(archdsl.load(name, **arguments).ir)


def assert_clean(graph):
    for direction in DIRECTIONS:
        for expand in (False, True):
            svg = draw(graph, direction=direction, expand=expand)
            assert faults(svg) == []
            assert max(size(svg)) <= 3 * min(size(svg))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_specs_are_clean(seed):
    assert_clean(archdsl.parse(any_spec(seed)).ir)
    assert_clean(archdsl.parse(tangled_spec(seed, 6)).ir)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_encoder_and_decoder_is_clean(seed):
    rng = random.Random(seed)

    def chain(least=1):
        steps = rng.choices(["conv(4, 3)", "bn", "relu", "basic(4)"], k=rng.randint(least, 4))
        return " -> ".join(steps or ["identity"])

    levels = range(rng.randint(2, 4))
    lines = [*(f"down{i}: {chain()}" for i in levels), chain(), "middle: conv(4, 1)"]
    for i in reversed(levels):
        skip = f"down{i}" + rng.choice(["", " -> conv(4, 1) -> bn -> relu"])
        merge = rng.choice([f"add(relu, {skip})", f"concat({skip}, bn) -> conv(4, 1)"])
        lines.append(rng.choice(["", f"up{i}: "]) + f"{merge} -> {chain(0)}")
    assert_clean(archdsl.parse("network U {\ninput 4x8x8\n" + "\n".join(lines) + "\n}").ir)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_wires_are_the_edges_of_the_graph(seed):
    net = archdsl.parse(tangled_spec(seed))
    flow = flow_of(net.ir.root, every_layer, net.ir.input_names)
    boxes, wires = gather(flow, lambda i: [layer_row([flow[i]], i)])
    held = [[cell.step for row in box.rows for cell in row.cells] or [box.step] for box in boxes]
    drawn = nx.DiGraph()
    for steps in held:
        nx.add_path(drawn, [flow[i].path for i in steps])
    drawn.add_edges_from(
        (flow[held[w.source][-1]].path, flow[held[w.target][0]].path) for w in wires
    )
    drawn.remove_node("")  # The outputs.
    assert nx.utils.edges_equal(drawn.edges, net.graph.edges)
    assert sorted(i for steps in held for i in steps) == list(range(len(flow)))


@pytest.mark.parametrize("seed", SEEDS)
def test_unrelated_wires_never_run_on_one_line(seed):
    graph = archdsl.parse(tangled_spec(seed)).ir
    for diagram in (views.folded(graph).backbone, views.expanded(graph, None).backbone):
        lines = {}
        for wire, route in zip(diagram.wires, lay_out(diagram, False).routes, strict=True):
            for a, b in pairwise(route):
                fixed = int(a[1] == b[1])
                assert a[fixed] == b[fixed]
                low, high = sorted((a[1 - fixed], b[1 - fixed]))
                others = lines.setdefault((fixed, round(a[fixed], 1)), [])
                for other, start, stop in others:
                    related = other.source == wire.source or other.target == wire.target
                    assert related or high <= start or stop <= low
                others.append((wire, low, high))


@pytest.mark.parametrize("seed", SEEDS)
def test_folding_loses_no_layer(seed):
    def count(flow):
        return sum(
            1 if isinstance(step.target, Op) else sum(count(u.flow) for u in units.run(step).units)
            for step in inner_steps(flow)
        )

    for text in (any_spec(seed), tangled_spec(seed, 40)):
        graph = archdsl.parse(text).ir
        units = Units(graph.root)
        flow = fold_repeats(views.backbone(graph, units))
        assert count(flow) == graph.root.layers
        assert sum(step.params for step in flow) == graph.root.params


def test_the_checker_finds_each_kind_of_fault():
    svg = draw(archdsl.load("lenet5").ir)
    box = next(r for r in elements(svg, "rect") if r.get("rx") == "2.5")
    x, y = float(box.get("x")), float(box.get("y"))
    for damage in (
        '<text x="330" y="300" font-size="12">past the edge</text>',
        f'<text x="{x - 12}" y="{y + 15}" font-size="12">astride</text>',
        f'<rect x="{x - 3}" y="{y + 5}" width="9" height="9"/>',
        f'<path d="M0,{y + 2}L300,{y + 2}" stroke="#39414d"/>',
    ):
        assert faults(svg.replace("</svg>", f"{damage}</svg>"))
