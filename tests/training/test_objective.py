import pytest
import torch
import torch.nn.functional as F

import archdsl
from archdsl.training.batches import Batch
from archdsl.training.objective import Scorer, objective_of

CAPSULES = """
  caps: conv(8, 3, stride = 2) -> capsules(4) -> squash -> routing(3, 4)
  lengths: capsule_lengths
  input label: [3] = lengths -> one_hot_max
  picture: caps -> capsule_mask(label) -> flatten -> linear(16) -> sigmoid
  output lengths, picture
"""


def scorer_of(body):
    torch.manual_seed(0)
    network = archdsl.parse(f"network N {{\n input 1x4x4\n {body}\n}}")
    objective, pixels = objective_of(network, 3), torch.rand(6, 1, 4, 4)
    return Scorer(network.to_torch(), objective), Batch(4 * pixels - 2, pixels, torch.arange(6) % 3)


def test_auxiliary_classifiers_count_for_less_and_features_for_nothing():
    scorer, batch = scorer_of("""
      feature: flatten -> linear(3)
      side: linear(3)
      main: feature -> relu -> linear(3)
      output main, side, feature
    """)
    main, side, _ = scorer.model(batch.inputs)
    loss, correct = scorer(*batch)
    expected = F.cross_entropy(main, batch.labels) + 0.3 * F.cross_entropy(side, batch.labels)
    torch.testing.assert_close(loss, expected)
    assert correct == (main.argmax(1) == batch.labels).sum()


@pytest.mark.parametrize("end", ["softmax", "log_softmax", "reshape(3x1x1)"])
def test_a_closing_softmax_is_not_applied_twice(end):
    bare, batch = scorer_of("flatten -> linear(3)")
    closed, _ = scorer_of(f"flatten -> linear(3) -> {end}")
    torch.testing.assert_close(closed(*batch), bare(*batch))


@pytest.mark.parametrize("training", [True, False])
def test_capsules_rebuild_the_pixels_and_see_the_label_only_in_training(training):
    scorer, batch = scorer_of(CAPSULES)
    lengths, picture = scorer.model(batch.inputs, batch.labels if training else None)
    expected = archdsl.margin_loss(lengths, batch.labels)
    expected += archdsl.reconstruction_loss(picture, batch.pixels)
    assert torch.equal(scorer.train(training)(*batch)[0], expected)


@pytest.mark.parametrize(
    ("spec", "arguments", "loss"),
    [
        ("capsnet", {}, "margin loss"),
        ("capsnet_decoder", {}, "margin loss + reconstruction"),
        (
            "googlenet",
            {"aux": True},
            "cross-entropy + 0.3 × cross-entropy of `aux1` + 0.3 × cross-entropy of `aux2`",
        ),
    ],
)
def test_shipped_specs_get_their_papers_losses(spec, arguments, loss):
    assert str(objective_of(archdsl.load(spec, classes=10, **arguments), 10)) == loss


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("flatten -> linear(10)", "returns 10, but the data has 3 classes"),
        ("conv(3, 3)", "returns 3×4×4"),
        ("a: flatten -> linear(3)\n b: linear(5)\n output a, b", "no loss for the output `b`"),
        (CAPSULES.replace("= lengths -> one_hot_max", ""), "nothing for the input `label`"),
        ("global_avg_pool -> pad_channels(3) -> flatten", "no parameters"),
    ],
)
def test_what_cannot_be_trained_is_refused(body, message):
    with pytest.raises(archdsl.ArchError, match=message):
        scorer_of(body)
