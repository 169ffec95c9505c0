"""CapsNet against the paper's procedure, written out in loops."""

import torch
from support.references import error, images

import archdsl


def squash(s):
    square = s.dot(s)
    return square / (1 + square) * s / square.sqrt()


def in_loops(model, image):
    """One image's class capsules, and each input capsule's couplings."""
    stem, primary = model.stem.conv1, model.primary.conv1
    maps = torch.conv2d(image, stem.weight, stem.bias).relu()
    maps = torch.conv2d(maps, primary.weight, primary.bias, stride=2)
    u = [
        squash(maps[8 * kind : 8 * kind + 8, row, column])
        for kind in range(32)
        for row in range(maps.shape[1])
        for column in range(maps.shape[2])
    ]
    (matrices,) = model.digits.parameters()
    inputs, outputs = range(len(u)), range(len(matrices))
    votes = [[matrices[j, i] @ u[i] for j in outputs] for i in inputs]
    b = torch.zeros(len(inputs), len(outputs), dtype=image.dtype)
    for _ in range(3):
        c = torch.stack([b[i].exp() / b[i].exp().sum() for i in inputs])
        v = [squash(sum(c[i, j] * votes[i][j] for i in inputs)) for j in outputs]
        b = b + torch.stack([torch.stack([votes[i][j].dot(v[j]) for j in outputs]) for i in inputs])
    return torch.stack(v), c


def small(name):
    torch.manual_seed(0)
    model = archdsl.load(name, input="1x19x19", classes=3).to_torch().double()
    # Larger votes take the couplings well away from uniform.
    torch.nn.init.normal_(*model.digits.parameters(), std=0.5)
    return model, images(1, 19, 19, dtype=torch.double)


def test_lengths_and_gradients():
    model, x = small("capsnet")
    expected = torch.stack([in_loops(model, image)[0].norm(dim=1) for image in x])
    actual = model(x)
    assert error(actual, expected) < 1e-12
    ours, theirs = (
        torch.autograd.grad(y[:, 0].sum(), model.parameters()) for y in (actual, expected)
    )
    assert max(map(error, ours, theirs)) < 1e-10


@torch.no_grad()
def test_each_input_capsules_couplings_sum_to_one():
    model, x = small("capsnet")
    (routing,) = [module for module in model.modules() if hasattr(module, "route")]
    _, couplings = routing.route(model.primary(model.stem(x)))
    assert couplings.shape == (2, 3, 128)
    assert error(couplings.sum(1), torch.ones(2, 128)) < 1e-12
    assert error(couplings[0].T, in_loops(model, x[0])[1]) < 1e-12
    assert couplings.std() > 0.02


def test_zeros_give_zero_output_and_finite_gradients():
    model, x = small("capsnet")
    for convolution in (model.stem.conv1, model.primary.conv1):
        torch.nn.init.zeros_(convolution.bias)
    x = torch.zeros_like(x).requires_grad_()
    lengths = model(x)
    assert not lengths.any()
    archdsl.margin_loss(lengths, torch.tensor([0, 1])).backward()
    assert all(tensor.grad.isfinite().all() for tensor in (x, *model.parameters()))


@torch.no_grad()
def test_the_decoder_sees_the_labels_capsule_or_else_the_longest():
    model, x = small("capsnet_decoder")
    capsules, _ = in_loops(model, x[0])
    first, second, third = (m for m in model.modules() if isinstance(m, torch.nn.Linear))

    def decoded(kept):
        masked = torch.zeros_like(capsules)
        masked[kept] = capsules[kept]
        return third(second(first(masked.flatten()).relu()).relu()).sigmoid().view(1, 19, 19)

    longest = int(capsules.norm(dim=1).argmax())
    other = (longest + 1) % 3
    assert error(model(x)[1][0], decoded(longest)) < 1e-12
    assert error(model(x, torch.tensor([other, 0]))[1][0], decoded(other)) < 1e-12


def test_capsules_and_reconstruction_follow_the_input():
    net = archdsl.load("capsnet_decoder", input="3x32x32")
    assert net.ir.output_names == ("lengths", "reconstruction")
    assert net.output_shape == ((10,), (3, 32, 32))
    assert net.backbone("primary").output_shape == (32 * 8 * 8, 8)
