"""Published transformers, fetched by name, give their sources' logits in the shipped specs."""

import huggingface_hub
import pytest
import torch
import transformers
from skimage import data

import archdsl
from archdsl import import_weights

VIT = "google/vit-base-patch16-224"
SENTENCE = "The days of the week are Monday, Tuesday, Wednesday, Thursday,"


def pretrained(kind, name):
    try:
        huggingface_hub.hf_hub_download(name, "model.safetensors")
        return kind.from_pretrained(name, dtype=torch.float32).eval()
    except OSError as reason:
        pytest.skip(f"the model hub cannot be reached: {reason}")


@pytest.mark.parametrize("side", [224, pytest.param(384, marks=pytest.mark.slow)])
@torch.no_grad()
def test_a_vision_transformer_on_a_photograph(side):
    source = pretrained(transformers.ViTForImageClassification, VIT)
    model = archdsl.load("vit_b_16", input=f"3x{side}x{side}").to_torch().eval()
    report = import_weights(model, VIT, adapt=side != 224)
    assert report.normalisation == ((0.5,) * 3,) * 2 and not report.unused

    cat = torch.tensor(data.chelsea()).permute(2, 0, 1)[None] / 127.5 - 1
    cat = torch.nn.functional.interpolate(cat, (side, side), mode="bilinear", antialias=True)
    expected = source(cat, interpolate_pos_encoding=True).logits
    torch.testing.assert_close(actual := model(cat), expected, rtol=0, atol=1e-4)
    assert 281 <= actual.argmax() <= 285  # ImageNet's five house cats.


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("gpt2", "openai-community/gpt2"),
        pytest.param("smollm2_135m", "HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_a_language_model_on_a_sentence(spec, name):
    source = pretrained(transformers.AutoModelForCausalLM, name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = archdsl.load(spec).to_torch().eval()
    assert all(key.endswith("attn.bias") for key in import_weights(model, name).unused)

    ids = tokenizer(SENTENCE, return_tensors="pt").input_ids
    torch.testing.assert_close(actual := model(ids), source(ids).logits, rtol=0, atol=1e-3)
    assert tokenizer.decode(actual[0, -1].argmax()) == " Friday"
