"""The interactive page, in headless Chromium."""

import shutil

import pytest
from support.figures import tangled_spec

import archdsl

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")

# Pairs of sibling boxes that overlap, and boxes that stick out of the frame around them.
FAULTS = """() => {
  const outline = (box) => box.querySelector("rect")?.getBoundingClientRect();
  let count = 0;
  for (const sheet of new Set([...document.querySelectorAll(".box")].map((b) => b.parentNode))) {
    const own = [...sheet.querySelectorAll(":scope > .box")].map((box) => {
      const [face] = [...box.children].filter((child) => child.tagName !== "text");
      return face.getBoundingClientRect();
    }).filter((r) => r.width);
    const frame = sheet.closest(".box") && outline(sheet.closest(".box"));
    own.forEach((a, i) => {
      if (frame && (a.left < frame.left - 1 || a.right > frame.right + 1)) count++;
      if (frame && (a.top < frame.top - 1 || a.bottom > frame.bottom + 1)) count++;
      for (const b of own.slice(i + 1))
        if (a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom) count++;
    });
  }
  return count;
}"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    page = browser.new_page(viewport={"width": 1300, "height": 1100})
    trouble = []
    page.on("pageerror", trouble.append)
    page.on("console", trouble.append)
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))

    def show(net, name="net.html", **options):
        net.draw(tmp_path / name, **options)
        page.goto((tmp_path / name).as_uri())
        return page

    yield show
    page.close()
    assert trouble == []


def fact(page, name):
    return page.text_content(f"dd[data-fact={name}]")


def test_open_inspect_and_fold(show):
    page = show(archdsl.load("resnet50"))
    assert page.locator("[data-path='layer2.0']").count() == 0
    page.click("[data-path=layer2]")
    page.click("[data-path='layer2.0']")
    page.click("#fit")
    page.locator("rect:has(+ text:text-is('3×3 conv, 128, /2'))").hover()
    assert fact(page, "name") == "layer2.0.conv2"
    assert (fact(page, "input"), fact(page, "output")) == ("128×56×56", "128×28×28")
    assert (fact(page, "parameters"), fact(page, "MACs")) == ("147,456", "115,605,504")
    assert "conv(" in fact(page, "line")
    assert page.locator(".dashed").count() == 2
    page.focus("[data-path=layer2]")
    page.keyboard.press("Enter")
    assert page.locator("[data-path='layer2.0']").count() == 0


def test_pan_and_zoom(show):
    page = show(archdsl.load("resnet20"))
    card = page.locator("[data-path=layer1]")
    start = card.bounding_box()
    page.mouse.move(start["x"] + 9, start["y"] + 9)
    page.mouse.down()
    page.mouse.move(start["x"] + 109, start["y"] + 59)
    page.mouse.up()
    assert card.get_attribute("aria-expanded") == "false"
    assert card.bounding_box() == pytest.approx(
        {**start, "x": start["x"] + 100, "y": start["y"] + 50}, abs=1.5
    )
    page.mouse.wheel(0, -300)
    page.wait_for_function("() => camera.scale > 2")
    assert card.bounding_box()["width"] > 1.5 * start["width"]
    page.click("#fit")
    assert card.bounding_box() == pytest.approx(start, abs=1.5)


@pytest.mark.parametrize("direction", ["down", "right"])
def test_nothing_overlaps_with_everything_open(show, direction):
    page = show(archdsl.load("resnet20"), direction=direction)
    page.click("#open")
    assert page.locator("#view text", has_text=" conv, ").count() == 19
    assert page.evaluate(FAULTS) == 0
    page.click("#fold")
    assert page.locator("#view text", has_text=" conv, ").count() == 1
    for seed in range(3):
        page = show(archdsl.parse(tangled_spec(seed, 8)), direction=direction, expand=True)
        assert page.evaluate(FAULTS) == 0


def test_users_text_stays_text(show, tmp_path):
    spec = tmp_path / "=<img src=x>&'\".arch"
    line = "стем: conv(4, 3)  # </script><!-- <b id=injected> $title"
    spec.write_text(f"network 网络 {{\n  input 3x8x8\n  {line}\n}}\n", encoding="utf-8")
    page = show(archdsl.load(spec))
    page.locator("rect:has(+ text:text-is('3×3 conv, 4'))").hover()
    assert (page.title(), fact(page, "name")) == ("网络", "стем")
    assert (fact(page, "source"), fact(page, "line")) == (f"{spec}:3", line)
    assert page.locator("#injected, img").count() == 0


def test_one_stage_alone(show):
    page = show(archdsl.load("resnet50"), stage="layer3")
    assert (
        page.locator("[data-path^='layer3.']").count() == page.locator("[data-path]").count() == 6
    )


def test_real_text_is_no_wider_than_it_was_measured(show):
    from archdsl.backends.figure.marks import text_width

    page = show(archdsl.load("mobilenet_v3_large"), "net.svg")
    measured = page.evaluate("""() => [...document.querySelectorAll("text")].map((t) => [
      t.textContent, +t.getAttribute("font-size"), t.hasAttribute("font-weight"),
      t.getComputedTextLength()])""")
    if measured[1][3] > 1.08 * text_width(*measured[1][:3]):
        pytest.skip("needs Helvetica, Arial or Liberation Sans")
    assert [text for *text, width in measured if width > text_width(*text) + 1] == []
