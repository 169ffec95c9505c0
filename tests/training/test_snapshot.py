import shutil
from pathlib import Path

import pytest

import archdsl
from archdsl import files
from archdsl.training.snapshot import restore, snapshot


def stored(network):
    Path("copy/lib").mkdir(parents=True)
    for name, text in snapshot(network).items():
        Path("copy", name).write_text(text, "utf-8")
    return Path("copy")


def body(network):
    return [(name, *layer.values()) for name, layer in network.graph.nodes(data=True)]


@pytest.mark.parametrize(
    ("spec", "arguments"),
    [
        ("resnet20", {"relu": "gelu", "bn": "group_norm(4)", "shortcut": "B  # projection"}),
        ("pyramidnet_a48", {"depth": 8, "input": (1, 28, 28), "rule": "multiplicative"}),
        ("capsnet_decoder", {}),
    ],
)
def test_a_copy_is_the_same_network(spec, arguments):
    network = archdsl.load(spec, **arguments)
    assert body(restore(stored(network))) == body(network)


def test_a_copy_needs_no_file_outside_it(workplace, monkeypatch):
    for folder, width in (("a", 4), ("b", 6)):
        Path("mine", folder).mkdir(parents=True)
        Path("mine", folder, "part.arch").write_text(f"block {folder} {{ conv({width}, 3) }}")
    Path("mine/my net.arch").write_text(
        'use "a/part.arch"\nuse "b/part.arch"  # Another file.\nuse resnet20\n'
        "network N {\n input 1x8x8\n a -> b -> ResNet20\n}"
    )
    network = archdsl.load("mine/my net.arch")
    folder = stored(network)
    shutil.rmtree("mine")
    monkeypatch.setattr(files, "SPECS", workplace / "gone")
    assert body(restore(folder)) == body(network)


def test_a_copy_uses_its_own_library():
    folder = stored(archdsl.load("tiny.arch"))
    for path in (folder / "lib").iterdir():
        path.write_text(path.read_text("utf-8").replace("relu", "gelu"), "utf-8")
    assert "gelu" in dict(restore(folder).graph.nodes(data="op")).values()
