"""Every format is valid, shows the same figure, and keeps users' text as text."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import pygraphviz
import pytest
from PIL import Image, ImageColor
from support.figures import elements, faults, size, texts

import archdsl
from archdsl.backends.figure import DIRECTIONS, draw, draw_profile
from archdsl.backends.figure.themes import THEMES

GALLERY = Path(__file__).parents[3] / "docs" / "gallery"
NAMES = ["стем", "層", "طبقة", "परत", "node", "a" * 200]
SCRIPTS = (
    "network Δίκτυο {\ninput 3x8x8\n" + "".join(f"{n}: conv(4, 3) -> tanh\n" for n in NAMES) + "}"
)
FILE_NAME = "=<b>&amp;\"'\\N]]>"


@pytest.mark.parametrize("theme", THEMES)
def test_a_png_shows_what_the_svg_shows(theme):
    graph = archdsl.load("resnet20").ir
    svg = draw(graph, theme=theme)
    image = Image.open(io.BytesIO(draw(graph, "png", theme=theme))).convert("RGB")
    assert image.size == tuple(2 * side for side in size(svg))
    assert image.getpixel((1, 1)) == ImageColor.getrgb(THEMES[theme]["paper"])
    for rect in (r for r in elements(svg, "rect") if r.get("rx") == "2.5"):
        x, y, width, height = (2 * float(rect.get(name)) for name in ("x", "y", "width", "height"))
        assert image.getpixel((x + 5, y + height / 2)) == ImageColor.getrgb(rect.get("fill"))
        lettering = image.crop((x + 8, y + 5, x + width - 8, y + height - 5))
        assert len(lettering.getcolors(4096)) > 2


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_a_pdf_has_real_text():
    def read(pdf):
        done = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True, check=True)
        return done.stdout.decode()

    graph = archdsl.parse(SCRIPTS).ir
    assert {"Δίκτυο", "стем", "3×3"} <= set(read(draw(graph, "pdf")).split())
    assert FILE_NAME in read(draw_profile({FILE_NAME: graph}, "pdf"))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_graphviz_lays_out_the_dot_file(direction):
    graph = pygraphviz.AGraph(draw(archdsl.load("resnet50").ir, "dot", direction=direction))
    assert graph.graph_attr["rankdir"] == {"down": "TB", "right": "LR"}[direction]
    assert [cluster.name for cluster in graph.subgraphs()] == ["cluster_a", "cluster_b"]
    assert sum(edge.attr["style"] == "dashed" for edge in graph.edges()) == 2
    assert {"3×3 conv, width, /stride", "×6"} <= set(texts(graph.draw(format="svg", prog="dot")))


@pytest.mark.parametrize("expand", [False, True])
def test_labels_in_any_script_stay_text(expand):
    graph = archdsl.parse(SCRIPTS).ir
    svg = draw(graph, expand=expand)
    laid_out = pygraphviz.AGraph(draw(graph, "dot", expand=expand)).draw(format="svg", prog="dot")
    for picture in (svg, laid_out):
        assert {"Δίκτυο", *NAMES[:-1]} <= set(texts(picture))
    assert faults(svg) == []
    assert size(svg)[0] < 800


def test_a_file_name_stays_text():
    svg = draw_profile({FILE_NAME + "\x01\udcff": archdsl.load("lenet5").ir})
    assert f"{FILE_NAME}\ufffd\ufffd (61.7K parameters)" in texts(svg.encode())


def test_a_png_too_large_to_read_is_refused():
    wide = archdsl.parse(
        "network N {\ninput 1x2x2\nconcat([conv(i + 1, 1) for i in range(200)])\n}"
    )
    with pytest.raises(archdsl.ArchError, match="too large for a readable PNG"):
        draw(wide.ir, "png", expand=True)


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    net = archdsl.load("lenet5")
    with pytest.raises(archdsl.ArchError, match=r"(?s)pygraphviz.*apt-get install"):
        net.draw(format="png")
    assert "LeNet5" in texts(net.draw().content)


def test_a_network_shows_its_figure_in_a_notebook(tmp_path):
    net = archdsl.load("lenet5")
    assert net._repr_svg_() == draw(net.ir)
    assert net.draw(theme="dark")._repr_mimebundle_() == {
        "image/svg+xml": draw(net.ir, theme="dark")
    }
    assert "<script" not in net.draw(format="html")._repr_mimebundle_()["text/html"]
    picture = net.draw(tmp_path / "net.png")
    assert picture._repr_mimebundle_() == {"image/png": (tmp_path / "net.png").read_bytes()}


@pytest.mark.parametrize("option", ["format", "direction", "theme"])
def test_a_wrong_option_lists_the_right_ones(option):
    with pytest.raises(archdsl.ArchError, match=f"the {option} cannot be `odd`"):
        archdsl.load("lenet5").draw(**{option: "odd"})


def test_the_gallery_is_what_its_command_makes(tmp_path):
    command = [sys.executable, GALLERY.parent / "make_gallery.py", tmp_path]
    subprocess.run(command, check=True)
    made = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*.*")}
    kept = [*GALLERY.iterdir(), GALLERY.with_suffix(".md")]
    assert made == {path.relative_to(GALLERY.parent): path.read_bytes() for path in kept}, (
        "run `python docs/make_gallery.py`"
    )
