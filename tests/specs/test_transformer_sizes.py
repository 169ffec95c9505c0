"""The transformer families against timm and transformers, at sizes that test their edges."""

import pytest
import timm
import torch
import transformers
from support.counting import measure
from torch.nn.attention import SDPBackend, sdpa_kernel

import archdsl
from archdsl.runtime.examples import example_inputs


def swin(*size):
    arguments = {"input": (3, *size), "width": 6, "blocks": [2, 2, 2], "heads": [1, 2, 3]}
    options = {"img_size": size, "embed_dim": 6, "depths": (2, 2, 2), "num_heads": (1, 2, 3)}
    return "swin_t", arguments, lambda: timm.create_model("swin_tiny_patch4_window7_224", **options)


def mobilevit(*size):
    return "mobilevit_xxs", {"input": (3, *size)}, lambda: timm.create_model("mobilevit_xxs")


def gpt2():
    sizes = {"n_embd": 12, "n_layer": 2, "n_head": 3, "vocab_size": 30, "n_positions": 16}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


def untied_llama():
    sizes = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2, "vocab_size": 30}
    config = transformers.LlamaConfig(num_attention_heads=2, rms_norm_eps=1e-5, **sizes)
    return transformers.LlamaForCausalLM(config)


SMALL = {"width": 12, "depth": 2, "words": 30, "input": 9}
CASES = {
    "swin with padded windows and odd grids": swin(68, 100),
    "swin with a side below one window": swin(20, 112),
    "swin down to one token": swin(12, 16),
    "mobilevit with odd maps": mobilevit(100, 72),
    "mobilevit with a map below one patch": mobilevit(32, 64),
    "gpt2 below its context": ("gpt2", SMALL | {"heads": 3, "context": 16}, gpt2),
    "llama untied": (
        "smollm2_135m",
        SMALL | {"heads": 2, "key_heads": 2, "hidden": 20, "base": 10000, "tied": False},
        untied_llama,
    ),
}


@pytest.mark.parametrize(("name", "arguments", "make"), CASES.values(), ids=CASES)
def test_counts_and_outputs(name, arguments, make):
    torch.manual_seed(0)
    net, source = archdsl.load(name, **arguments), make().double()
    for weight in source.parameters():
        weight.detach().add_(0.1 * torch.randn_like(weight))
    model = net.to_torch(plain=True).double().eval()
    archdsl.import_weights(model, source.state_dict())
    (x,) = example_inputs(net.ir)
    x = x.double() if x.is_floating_point() else x
    with sdpa_kernel(SDPBackend.MATH):  # The counter does not see into the fused kernel.
        expected, params, macs = measure(source, x)
    assert (net.params, net.macs) == (params, macs)
    torch.testing.assert_close(
        model(x), getattr(expected, "logits", expected), atol=1e-6, rtol=1e-6
    )
