"""What users stored with a release opens whole. The files in stored/ are never rewritten."""

import hashlib
import io
import json
import lzma
from pathlib import Path

import pytest
import torch
from support.manual import run_examples

import archdsl

STORED = Path(__file__).parent / "stored"
KEYS = json.loads((STORED / "keys1.json").read_text("utf-8"))


@pytest.mark.parametrize("name", KEYS)
def test_a_shipped_spec_keeps_its_keys_their_order_and_their_shapes(name):
    with torch.device("meta"):
        state = archdsl.load(name).to_torch().state_dict()
    text = "\n".join(f"{key} {list(tensor.shape)}" for key, tensor in state.items())
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == KEYS[name]


@pytest.fixture
def saved():
    data = lzma.decompress((STORED / "modules1.pt.xz").read_bytes())
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.parametrize("kind", ["default", "plain", "optimized", "optimized_by_hand"])
def test_a_pickled_module_gives_the_outputs_that_it_gave(saved, kind):
    with torch.no_grad():
        torch.testing.assert_close(saved["models"][kind](saved["x"]), saved["outputs"][kind])


@pytest.mark.parametrize("kind", ["default", "plain"])
def test_a_pickled_module_trains_as_it_did(saved, kind):
    model = saved["models"][kind].train()
    model(saved["x"]).square().sum().backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    torch.testing.assert_close(gradients, saved["gradients"], rtol=1e-4, atol=1e-4)


def test_a_pickled_module_leaves_its_pasted_fast_paths_for_the_engine(saved):
    saved["models"]["default"](saved["x"])
    assert "runs on the engine" in archdsl.explain(saved["models"]["default"]).splitlines()[0]


PAGES = (STORED / "examples1.md").read_text("utf-8").split("\n## ")[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.split()[0])
def test_the_programs_in_the_released_manual_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert run_examples(page, page.split()[0]) > 0
