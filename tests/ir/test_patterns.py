"""`rearrange` against einops, and `einsum` against torch's."""

import math
import random
import re

import einops
import pytest
import torch
from support.counting import measure, shapes

import archdsl
from archdsl.ir.shapes import Map, Tokens, Vector


def network(shape, *lines):
    return archdsl.parse("\n".join(["network N {", f"input {list(shape)}", *lines, "}"]))


def grouped(names, rng):
    """The names in one to four axes, of which some may be empty."""
    cuts = sorted(rng.choices(range(len(names) + 1), k=rng.randint(0, 3)))
    return [names[a:b] for a, b in zip([0, *cuts], [*cuts, len(names)], strict=True)]


def spelled(groups):
    return " ".join(g[0] if len(g) == 1 else f"({' '.join(g)})" if g else "1" for g in groups)


def test_rearrange_agrees_with_einops():
    rng = random.Random(0)
    for case in range(80):
        sizes = {name: rng.randint(1, 4) for name in rng.sample(["c", "h", "w", "p1", "p2"], 4)}
        before, after = grouped(list(sizes), rng), grouped(rng.sample(list(sizes), 4), rng)
        given = {name: sizes[name] for group in before for name in group[rng.randint(0, 1) :]}
        x = torch.randn(2, *[math.prod(sizes[name] for name in group) for group in before])
        expected = einops.rearrange(x, f"b {spelled(before)} -> b {spelled(after)}", **given)
        batch, keywords = "b " * (case % 2), "".join(f", {n} = {v}" for n, v in given.items())
        pattern = f"{batch}{spelled(before)} -> {batch}{spelled(after)}"
        net = network(
            [x[0].numel()], f"reshape({list(x.shape[1:])})", f'rearrange("{pattern}"{keywords})'
        )
        assert net.output_shape == shapes(expected), pattern
        assert torch.equal(net.to_torch(plain=True)(x.flatten(1)), expected), pattern


@pytest.mark.parametrize(
    ("pattern", "given", "kind"),
    [
        ("b c (h p) (w q) -> b (h w) (p q c)", {"p": 2, "q": 3}, Tokens),
        ("b c h w -> b h w c", {}, Tokens),
        ("b (g c) ... -> b (c g) ...", {"g": 2}, Map),
        ("b c ... -> b (...) c", {}, Tokens),
        ("... h w -> ... w h", {}, Map),
        ("b c h w -> b c (h w)", {}, Map),
        ("b ... -> b (...)", {}, Vector),
    ],
)
def test_the_kind_follows_the_channels_and_the_module_takes_other_sizes(pattern, given, kind):
    keywords = "".join(f", {name} = {size}" for name, size in given.items())
    net = network((4, 6, 9), f'rearrange("{pattern}"{keywords})')
    assert type(net.ir.output_shapes[0]) is kind
    x = torch.randn(3, 4, 10, 12)
    assert torch.equal(net.to_torch(plain=True)(x), einops.rearrange(x, pattern, **given))


def test_the_kind_can_be_stated():
    net = network((4, 6), 'rearrange("c n -> c n", kind = "tokens") -> linear(3)')
    assert net.ir.output_shapes == (Tokens((4, 3)),)


def test_a_size_may_be_an_argument_of_the_class():
    text = 'network N(p = 2) {\ninput 1x12\nrearrange("c (n p) -> (c p) n", p = p) -> conv(2, 1)\n}'
    model = type(archdsl.parse(text).to_torch(plain=True))(p=3)
    assert shapes(model(torch.randn(1, 1, 12))) == (2, 4)


def test_einsum_agrees_with_torch_in_values_and_macs():
    rng = random.Random(0)
    for _ in range(60):
        sizes = {name: rng.randint(1, 4) for name in "ijklm"}
        terms = ["".join(rng.sample("ijklm", rng.randint(1, 2))) for _ in range(rng.randint(1, 3))]
        used = sorted(set("".join(terms)))
        result = "".join(rng.sample(used, rng.randint(1, min(3, len(used)))))
        xs = [torch.randn(2, *[sizes[name] for name in term]) for term in terms]
        inputs = [f"input t{i}: {list(x.shape[1:])}" for i, x in enumerate(xs[1:])]
        operands = ", ".join(["input", *[f"t{i}" for i in range(len(inputs))]])
        pattern = f"{', '.join(' '.join('b' + term) for term in terms)} -> {' '.join('b' + result)}"
        net = network(xs[0].shape[1:], *inputs, f'einsum({operands}, "{pattern}")')
        output, _, macs = measure(net.to_torch(plain=True), *xs)
        torch.testing.assert_close(output, torch.einsum(pattern.replace(" ", ""), *xs))
        assert (net.output_shape, net.macs) == (shapes(output), macs), pattern


def test_einsum_takes_long_names_an_ellipsis_and_weights_without_a_batch():
    pattern = "batch old ..., new old -> batch new ..."
    net = network((3, 4, 5), f'einsum("{pattern}", input, parameter(6x3, normal(1)))')
    model, x = net.to_torch(plain=True), torch.randn(2, 3, 4, 5)
    torch.testing.assert_close(model(x), einops.einsum(x, *model.parameters(), pattern))
    assert (net.params, net.macs) == (18, 18 * 20)


def test_no_word_of_a_pattern_reaches_the_source():
    source = network(
        (4, 6),
        'rearrange("exit (breakpoint 宽) eval -> exit 宽 (eval breakpoint)", breakpoint = 2)',
        'einsum(identity, identity, "exit 宽 eval, exit quit eval -> exit 宽 quit")',
    ).source(plain=True)
    assert not re.search("exit|breakpoint|宽|eval|quit", source)
    with pytest.raises(archdsl.SpecError, match="has no place in this pattern"):
        network((4, 6), """rearrange("c n -> n c'); {0} #")""")
