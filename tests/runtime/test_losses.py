import pytest
import torch
import torch.nn.functional as F

import archdsl


def test_margin_loss_by_hand():
    lengths = torch.tensor([[0.6, 0.3, 0.05], [0.95, 0.1, 0.0]])
    first, second = 0.3**2 + 0.5 * 0.2**2, 0.5 * 0.85**2 + 0.9**2
    loss = archdsl.margin_loss(lengths, torch.tensor([0, 2]))
    assert loss.item() == pytest.approx((first + second) / 2)


def test_margin_loss_takes_several_present_classes():
    loss = archdsl.margin_loss(torch.tensor([[0.5, 0.7, 0.3]]), torch.tensor([[1, 1, 0]]))
    assert loss.item() == pytest.approx(0.4**2 + 0.2**2 + 0.5 * 0.2**2)


def test_reconstruction_loss_is_a_weighted_mean_squared_error():
    torch.manual_seed(0)
    images, flat = torch.rand(4, 1, 28, 28), torch.rand(4, 784)
    expected = 0.392 * F.mse_loss(flat, images.flatten(1))
    torch.testing.assert_close(archdsl.reconstruction_loss(flat, images), expected)


def test_half_precision_is_summed_in_float32():
    x = torch.full((2, 3), 0.5, dtype=torch.bfloat16)
    assert archdsl.margin_loss(x, torch.tensor([0, 1])).dtype == torch.float32
    assert archdsl.reconstruction_loss(x, x).dtype == torch.float32


@pytest.mark.parametrize("loss", ["margin_loss", "reconstruction_loss"])
def test_shapes_never_broadcast(loss):
    with pytest.raises(archdsl.ArchError, match=r"\(4, 1\)"):
        getattr(archdsl, loss)(torch.rand(4, 10), torch.zeros(4, 1))
