"""Hostile specs are refused with the limit named, and real ones are far from the limits."""

import pytest

import archdsl
from archdsl import limits


def net(body, before=""):
    return f"{before}\nnetwork N {{\ninput 1x4x4\n{body}\n}}"


def doubling(leaf, call="b{0} -> b{0}"):
    blocks = [f"block b{i + 1} {{ {call.format(i)} }}" for i in range(40)]
    return net("b40", "\n".join([f"block b0 {{ {leaf} }}", *blocks]))


HOSTILE = {
    "a billion repeats": (net("stage s: 1e9 x relu"), limits.LAYERS),
    "endless block": (net("b", "block b { relu -> b }"), limits.CALL_DEPTH),
    "endless fork": (net("b(0)", "block b(n) { add(b(n + 1), b(n + 2)) }"), limits.CALL_DEPTH),
    "endless function": (net("conv(f(1), 1)", "let f(n) = f(n + 1)"), limits.CALL_DEPTH),
    "doubling blocks": (doubling("relu"), limits.LAYERS),
    "doubling nothing": (doubling("identity"), limits.LAYERS),
    "doubling chains": (
        net(
            "c40",
            "let c0 = identity\n" + "\n".join(f"let c{i + 1} = c{i} -> c{i}" for i in range(40)),
        ),
        limits.STEPS,
    ),
    "doubling lists": (
        net(
            "conv(len(c40), 1)",
            "let c0 = [1]\n" + "\n".join(f"let c{i + 1} = [c{i}, c{i}]" for i in range(40)),
        ),
        limits.LIST_ITEMS,
    ),
    "nested loops": (net("for a in range(9999) { for b in range(9999) { } }"), limits.STEPS),
    "long range": (net("for a in range(1e12) { }"), limits.LIST_ITEMS),
    "tower of powers": (net("conv(9 ** 9 ** 9, 1)"), limits.NUMBER_BITS),
    "huge exponent": (net("conv(1e999999999, 1)"), 300),
    "brackets": (net("conv(" + "(" * 10_000 + "1" + ")" * 10_000 + ", 1)"), limits.NESTING),
    "operators": (net("conv(" + "1 + " * 10_000 + "1, 1)"), limits.NESTING),
    "huge map": (net("upsample(99999) -> upsample(99999)"), limits.SIZE),
    "huge strides": (net("for i in range(9999) { conv(1, 1, stride = 1e9) }"), limits.NUMBER_BITS),
    "huge text": ("# padding\n" * 30_000, limits.FILE_BYTES // 1024),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_refused_with_the_limit_named(name):
    text, limit = HOSTILE[name]
    with pytest.raises(archdsl.SpecError) as raised:
        archdsl.parse(text)
    message = raised.value.diagnostics[-1].message
    assert "limit" in message
    assert str(limit) in message.replace(",", "")
    assert len(str(raised.value)) < 3000


def test_a_use_cycle_names_its_files(tmp_path):
    (tmp_path / "a.arch").write_text(net("relu", 'use "b.arch"'))
    (tmp_path / "b.arch").write_text('use "a.arch"')
    with pytest.raises(archdsl.SpecError, match=r"cycle: .*a\.arch -> .*b\.arch -> .*a\.arch"):
        archdsl.load(tmp_path / "a.arch")


def test_use_reads_only_specs(tmp_path):
    (tmp_path / "notes.txt").write_text("private words")
    (tmp_path / "a.arch").write_text(net("relu", 'use "notes.txt"'))
    with pytest.raises(archdsl.SpecError) as raised:
        archdsl.load(tmp_path / "a.arch")
    assert "private" not in str(raised.value)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("resnet1202", {}), ("resnet1202", {"drop": 0.5}), ("pyramidnet_a270", {})],
)
def test_ten_times_the_deepest_network_is_within_the_limits(name, arguments):
    assert archdsl.load(name, depth=12002, **arguments).ir.root.layers > 40_000


def test_calls_that_double_forty_times_can_be_passed_and_compared():
    lets = [f"let {v}{i + 1} = two({v}{i}, {v}{i})" for i in range(40) for v in "ab"]
    before = [
        "block two(f, g) { f -> g }",
        "block keep(f) { tanh }",
        "let a0 = relu\nlet b0 = relu",
    ]
    text = net("keep(a40) -> keep(b40)\nif a40 == b39 { relu }", "\n".join(before + lets))
    assert len(archdsl.parse(text).graph) == 3


def sized(body, before=""):
    return f"{before}\nnetwork N(w = 2, v = 3) {{\ninput 1x4x4\n{body}\n}}"


def lets(formula, count):
    lines = [f"let a{i + 1} = {formula.replace('A', f'a{i}')}" for i in range(count)]
    return "\n".join(["let a0 = w", *lines, f"conv(a{count}, 1)"])


GROWING = {
    "doubling lets": sized(lets("max(A, A + v - 3)", 200)),
    "products of sums": sized(lets("(A + v) * (A - v + 3) // (A + v)", 100) + " -> relu"),
    "a long sum": sized("conv(sum([w + k % v for k in range(3000)]) % 7 + 1, 1)"),
    "doubling functions": sized(
        "conv(f14(w), 1)",
        "let f0(a) = ceil(a / 2)\n"
        + "\n".join(f"let f{i + 1}(a) = max(f{i}(a), f{i}(a + 1) - 1)" for i in range(10))
        + "\nlet f14(a) = f10(a)",
    ),
    "many decisions": sized("for k in range(3000) { if w * k < v { relu } }\nconv(w, 1)"),
    "sizes that build on each other": sized(
        "stage s: 300 x b(w)", "block b(n) { conv(max(input.channels, n, input.channels % 3), 1) }"
    ),
    "nested stages": sized(
        "b12(w)",
        "block b0(n) { conv(n, 1) }\n"
        + "\n".join(f"block b{i + 1}(n) {{ stage s: 2 x b{i}(n) }}" for i in range(12)),
    ),
    "nested stages of one": sized(
        "b20(w - 1)",
        "block b0(n) { conv(n, 1) }\n"
        + "\n".join(f"block b{i + 1}(n) {{ stage s: n x b{i}(n) }}" for i in range(20)),
    ),
    "nested bodies": sized(
        "stage s: w x twice { " * 8 + "conv(v, 1)" + " }" * 8, "block twice(body) { body }"
    ),
    "every case of many flags": sized(
        "stage s: 32 x b",
        "block b(index = 0) {\n"
        + "\n".join(f"if index // {2**i} % 2 == 1 {{ t{i}: tanh }}" for i in range(5))
        + "\n}",
    ),
}


@pytest.mark.parametrize("name", GROWING)
def test_expressions_that_could_grow_without_bound_give_a_short_module(name):
    network = archdsl.parse(GROWING[name])
    assert max(map(len, network.source().splitlines())) < 4000
    assert network.draw().content
    assert sum(weight.numel() for weight in network.to_torch().parameters()) == network.params
