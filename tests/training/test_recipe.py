import pytest
import torch
from torch.optim import lr_scheduler

import archdsl
from archdsl.training.recipe import complete, learning_rate


def recipe(spec="resnet20", has_margin=False, **options):
    return complete(options, archdsl.load(spec), has_margin, True, 50_000, 1)


def test_the_defaults_are_the_papers():
    residual, capsule = recipe(), recipe("capsnet", has_margin=True)
    assert (residual.optimizer, residual.lr, residual.momentum) == ("sgd", 0.1, 0.9)
    assert (residual.weight_decay, residual.batch_size, residual.shift) == (1e-4, 128, 4)
    assert (capsule.optimizer, capsule.lr, capsule.shift) == ("adam", 0.001, 2)


def test_starting_weights_bring_a_recipe_for_fine_tuning():
    tuned = recipe(weights="start.pt")
    assert (tuned.optimizer, tuned.lr, tuned.batch_size, tuned.warmup) == ("adam", 0.001, 32, 1)
    assert recipe(weights="start.pt", optimizer="sgd").lr == 0.01
    assert (tuned.shift, recipe(weights="start.pt", subset=300).batch_size) == (2, 16)


def test_only_very_deep_networks_warm_up():
    assert [recipe(spec).warmup for spec in ("resnet44", "plain56", "resnet110")] == [0, 1, 1]
    rates = [learning_rate(recipe("resnet110", schedule="step"), step, 4) for step in range(5)]
    assert rates == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1])


@pytest.mark.parametrize("schedule", ["cosine", "step"])
def test_schedules_are_torchs(schedule):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    if schedule == "cosine":
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 40)
    else:
        scheduler = lr_scheduler.MultiStepLR(optimizer, [20, 30])
    ours = recipe(schedule=schedule, epochs=4)
    for step in range(40):
        assert learning_rate(ours, step, 10) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_a_network_with_tokens_gets_a_transformers_recipe():
    fresh, tuned = recipe("deit_tiny", epochs=20), recipe("deit_tiny", weights="start.pt")
    assert (fresh.optimizer, fresh.lr, fresh.weight_decay, fresh.warmup) == ("adam", 1e-3, 0.05, 2)
    assert (fresh.decay_on, fresh.clip, tuned.lr) == ("matrices", 1, 1e-4)
    assert (recipe().decay_on, recipe().clip) == ("all", 0)
