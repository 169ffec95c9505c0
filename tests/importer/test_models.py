"""Whole models through `from_torch`: hand-written ones, Hugging Face's and some of the sweep."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from support import student_models
from support.imported import assert_same_outputs, count, externs, shaken
from support.student_models import MODELS, example
from torch import nn

import archdsl
from archdsl.ir.flat import flatten


@pytest.mark.parametrize("name", MODELS)
def test_a_hand_written_model(name):
    torch.manual_seed(0)
    model = shaken(MODELS[name]())
    net = archdsl.from_torch(model, example(model, batch=1))
    assert (externs(net), net.remarks, net.warnings) == ([], (), ())
    assert net.params == count(model)
    assert_same_outputs(net, model, *example(model, batch=4))
    assert name in net.draw().content


@pytest.mark.parametrize(
    "function",
    [
        nn.GLU(1),
        nn.Softsign(),
        nn.LogSigmoid(),
        nn.Threshold(0.5, 0.5),
        lambda x: F.interpolate(x, size=3, mode="area"),
        lambda x: F.cosine_similarity(x.flatten(1), x.relu().flatten(1)),
        lambda x: F.pairwise_distance(x.flatten(1), x.relu().flatten(1), keepdim=True),
        lambda x: F.pairwise_distance(x.flatten(1), x.relu().flatten(1), p=1),
    ],
)
def test_a_function_that_is_several_layers(function):
    class Model(nn.Conv2d):
        def forward(self, x):
            return function(super().forward(x)).reshape(len(x), -1)

    model, x = Model(3, 4, 1), torch.randn(2, 3, 6, 6)
    net = archdsl.from_torch(model, x)
    assert externs(net) == []
    assert_same_outputs(net, model, x)


def test_the_spec_follows_the_source_to_another_size():
    model = shaken(student_models.SmallUNet())
    net = archdsl.from_torch(model, example(model))
    assert_same_outputs(net, model, torch.randn(3, 1, 24, 40), input=(1, 24, 40))


def test_inputs_and_outputs_keep_their_names():
    model = student_models.ImageAndTable()
    image, table = example(model)
    assert archdsl.from_torch(model, (image, table)).ir.input_names == ("input", "table")
    by_keyword = archdsl.from_torch(model, {"image": image, "table": table})
    assert by_keyword.ir.input_names == ("input", "table")
    model = student_models.InDataclass()
    assert archdsl.from_torch(model, example(model)).ir.output_names == ("kind", "box")


def test_what_the_forward_never_uses_is_left_out_and_named():
    model = student_models.LeNet()
    used, model.spare = count(model), nn.Linear(10, 10)
    with pytest.warns(UserWarning, match="110 parameters.*`spare`"):
        net = archdsl.from_torch(model, example(model))
    assert net.params == used


def test_outputs_of_training_alone_are_left_out():
    model = torchvision.models.googlenet(init_weights=False)
    with pytest.warns(UserWarning) as caught:
        net = archdsl.from_torch(model, torch.randn(1, 3, 64, 64))
    assert any("`aux_logits2` and `aux_logits1` are left out" in str(w) for w in caught)
    assert net.params == count(model) - count(model.aux1) - count(model.aux2)
    assert (externs(net), net.output_shape) == ([], (1000,))


def _bert(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    return transformers.BertModel(
        transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    )


def _gpt2(transformers):
    config = transformers.GPT2Config(vocab_size=99, n_positions=40, n_embd=32, n_layer=2, n_head=4)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("build", [_bert, _gpt2])
def test_transformers(build):
    model = shaken(build(pytest.importorskip("transformers")))
    net = archdsl.from_torch(model, torch.randint(99, (1, 16)))
    assert (externs(net), net.params) == ([], count(model))
    assert_same_outputs(net, model, torch.randint(99, (3, 16)))
    assert sum(layer.op.category == "attention" for layer in flatten(net.ir).layers) == 2


def test_windows_whose_padding_takes_part_after_a_layer():
    from timm.models.vision_transformer_sam import VisionTransformerSAM

    sizes = {"embed_dim": 16, "depth": 1, "num_heads": 2, "window_size": 3, "num_classes": 2}
    model = shaken(VisionTransformerSAM(20, 4, use_rel_pos=True, **sizes))
    net = archdsl.from_torch(model, x := torch.randn(2, 3, 20, 20))
    assert_same_outputs(net, model, x)


def test_a_sample_of_the_sweep():
    script = Path(__file__).parents[2] / "benchmarks" / "import_sweep.py"
    names = ["regnetx_002", "efficientformer_l1", "squeezenet1_1"]
    done = subprocess.run(
        [sys.executable, script, "--only", *names], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| timm | 2 | 2 | 2 | 2 | 2 |" in done.stdout
    assert "| torchvision | 1 | 1 | 1 | 1 | 1 |" in done.stdout
