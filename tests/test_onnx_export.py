import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support.inference import with_statistics

import archdsl
from archdsl import onnx_export
from archdsl.diagnostics import ArchError
from archdsl.ir.shapes import Ids
from archdsl.onnx_export import export_onnx

SMALL = {"input": (3, 32, 32), "classes": 7}
# An export takes seconds, so by default only shallow networks run, chosen to cover the layers.
FAMILIES = {
    "alexnet_original": {"input": (3, 67, 67), "classes": 7},
    "resnet20": {"depth": 8},
    "pyramidnet_a48": {"depth": 8},
    "densenet_bc100_k12": {"depth": 10},
    "capsnet_decoder": {"input": (1, 20, 20)},
    "regnet_y_800mf": {"depth": 4, **SMALL},
    "convnext_tiny": {"blocks": [1, 1, 1, 1], "width": 8, **SMALL},
    "unet": {"width": 4, "input": (3, 32, 32)},
    "deit_tiny": {"width": 12, "depth": 1, **SMALL},
}
FULL_SIZE = [
    *(
        "lenet5",
        "seresnet50",
        "unet",
        "alexnet",
        "vgg11",
        "googlenet",
        "googlenet_original",
        "resnet50",
        "resnet50d",
    ),
    *("resnext50_32x4d", "preact_resnet164", "wrn16_8", "pyramidnet_a48", "densenet121", "capsnet"),
    *("mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "regnet_y_800mf", "convnext_tiny"),
]


def exported(net):
    """A model with random weights and statistics, and its ONNX file."""
    model = with_statistics(net.to_torch(plain=True))
    return model, export_onnx(net, model)


def session_of(content):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(content, options)


def assert_agrees(model, session, shapes):
    for batch in (1, 3):
        inputs = [
            torch.randint(9, (batch, *s)) if isinstance(s, Ids) else torch.randn(batch, *s)
            for s in shapes
        ]
        with torch.no_grad():
            wanted = model(*inputs)
        feed = {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        for got, y in zip(session.run(None, feed), wanted, strict=True):
            np.testing.assert_allclose(got, y, rtol=0, atol=1e-4 * y.abs().max().item())


@pytest.mark.parametrize(
    ("name", "arguments"),
    [*FAMILIES.items(), *(pytest.param(name, {}, marks=pytest.mark.slow) for name in FULL_SIZE)],
)
def test_a_family_member_agrees_with_torch_at_batch_1_and_3(name, arguments):
    net = archdsl.load(name, **arguments)
    model, content = exported(net)
    assert_agrees(model, session_of(content), net.ir.input_shapes[:1])


def test_padding_and_arithmetic_agree_with_torch():
    net = archdsl.parse("""
        network Pieces {
          input 2x17x20
          input step: [1]
          conv(4, 3, stride = 2, padding = same_tf, padding_mode = reflect) -> max_pool(2, 1, same)
          grn + (step -> sinusoid(4)) * parameter(4, normal(1)) - constant([1, 2, 3, 4])
          pad(1, mode = circular) -> rms_norm -> identity / (variance("positions") + 1)
          rearrange("b (g c) h w -> b (h w) (c g)", g = 2)
          einsum(identity, identity, "b n c, b n d -> b c d")
        }
    """)
    model, content = exported(net)
    assert_agrees(model, session_of(content), net.ir.input_shapes)


def test_the_file_has_the_specs_names_a_free_batch_and_no_local_trace(capfd):
    # The exporter has its own values named `relu` and `conv2d`.
    net = archdsl.parse("""
        network Two {
          input 3x8x8
          input offset: 4x8x8
          relu: conv(4, 3) -> bn -> hardswish -> conv(4, 1) -> hardsigmoid
          conv2d: add(silu -> conv(4, 1), offset)
          output conv2d, relu
        }
    """)
    model, content = exported(net)
    assert capfd.readouterr() == ("", "")
    onnx.checker.check_model(content, full_check=True)
    session = session_of(content)
    assert [(i.name, i.shape) for i in session.get_inputs()] == [
        ("input", ["batch", 3, 8, 8]),
        ("offset", ["batch", 4, 8, 8]),
    ]
    assert [(o.name, o.shape[0]) for o in session.get_outputs()] == [
        ("conv2d", "batch"),
        ("relu", "batch"),
    ]
    assert b".py" not in content
    assert_agrees(model, session, net.ir.input_shapes)


def test_two_labels_for_one_tensor_are_two_outputs():
    net = archdsl.parse("network Same {\n input 2x4x4\n a: tanh\n b: identity\n output a, b\n}")
    session = session_of(export_onnx(net))
    assert [output.name for output in session.get_outputs()] == ["a", "b"]
    assert_agrees(net.to_torch(), session, [net.input_shape])


RARER_LAYERS = """
    prelu; elu; selu; mish; softplus; log_softmax; drop_path(0.2); channel_shuffle(2); channel_max;
    group_norm(2); instance_norm; lrn(4, alpha = 0.5); zero_pad(1, 2); pixel_shuffle(2); conv(3, 2);
    max_pool(2, ceil = true); avg_pool(3, stride = 2, padding = 1, ceil = true); global_max_pool;
    adaptive_avg_pool(3); upsample(3, mode = bilinear); max_pool(3) -> resize(start)
""".split(";")  # noqa: SIM905


@pytest.mark.slow
def test_layers_that_no_family_uses():
    lines = [f"y{n}: start -> {layer.strip()}" for n, layer in enumerate(RARER_LAYERS)]
    outputs = ", ".join(f"y{n}" for n in range(len(lines)))
    net = archdsl.parse(
        "\n".join(
            ["network Rare {", "input 4x7x10", "start: tanh", *lines, f"output {outputs}", "}"]
        )
    )
    model, content = exported(net)
    assert_agrees(model, session_of(content), [net.input_shape])


@pytest.mark.parametrize(
    ("shape", "body", "other", "names"),
    [
        (
            "3x16x16",
            "a: conv(4, 3)\n max_pool(2) -> conv(4, 3, stride = 2) -> resize(a)",
            (3, 41, 23),
            ["batch", 3, "rows", "columns"],
        ),
        (
            "ids(8)",
            "embedding(9, 8) -> positions(8) -> attention(2, causal = true, rotary = true)",
            Ids((3,)),
            ["batch", "length"],
        ),
    ],
)
def test_a_free_size(shape, body, other, names):
    net = archdsl.parse(f"network N {{\n input {shape}\n {body}\n}}")
    model = net.to_torch(plain=True)
    session = session_of(export_onnx(net, model, dynamic_size=True))
    assert session.get_inputs()[0].shape == names
    assert_agrees(model, session, [other])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("flatten -> linear(2)", "takes no other size"),
        ("conv(4, 4, stride = 4, padding = valid) -> tokens -> positions", "takes no other size"),
        ("adaptive_avg_pool(4)", "cannot be written"),
    ],
)
def test_a_size_that_cannot_be_free_is_refused(body, message):
    with pytest.raises(ArchError, match=message):
        export_onnx(archdsl.parse(f"network N {{\n input 2x8x8\n {body}\n}}"), dynamic_size=True)


def test_a_layer_that_cannot_be_exported_is_named():
    net = archdsl.parse("network Uneven {\n input 2x7x7\n adaptive_max_pool(3)\n}")
    with pytest.raises(ArchError, match="no form for adaptive_max_pool2d"):
        export_onnx(net)


def test_a_missing_package_is_named_with_the_extra_to_install(monkeypatch):
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: name == "onnx" or None)
    with pytest.raises(ArchError, match=r"(?s)needs onnxscript.*archdsl\[onnx\]"):
        export_onnx(archdsl.load("lenet5"))


def test_a_network_past_the_file_limit_is_refused_before_it_is_built():
    with pytest.raises(ArchError, match="2 GiB"):
        export_onnx(archdsl.load("lenet5", classes=10**7))


def test_an_onnxscript_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(onnx_export, "version", lambda _: "0.6.2")
    with pytest.raises(ArchError, match=r"needs onnxscript 0\.7"):
        export_onnx(archdsl.load("lenet5"))


def test_a_mask_is_free_with_its_tokens_beside_an_input_of_one_size():
    net = archdsl.parse("""
        network N {
          input ids(6)
          input padding: [6]
          input sound: tokens(5, 4)
          heard: sound -> positions
          input -> embedding(9, 4) -> attention(2, score_bias = padding) -> attention(2, heard)
        }
    """)
    model = net.to_torch(plain=True)
    session = session_of(export_onnx(net, model, dynamic_size=True))
    assert_agrees(model, session, [Ids((11,)), (11,), (5, 4)])
