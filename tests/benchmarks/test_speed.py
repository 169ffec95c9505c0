import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "speed.py"


def test_the_command_reports_every_contender_and_counts_saved_memory(tmp_path):
    spec = tmp_path / "tiny.arch"
    spec.write_text(
        "network Tiny {\n input 3x16x16\n conv(32, 3) -> tanh -> flatten -> linear(2)\n}"
    )
    options = f"--networks {spec} --batch 8 --rounds 2 --seconds 0 --json {tmp_path / 'run.json'}"
    done = subprocess.run(
        [sys.executable, SCRIPT, *options.split()], capture_output=True, text=True, check=True
    )
    training, inference = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert list(training["results"]) == ["ours", "stock", "channels_last"]
    assert list(inference["results"]) == ["ours", "stock", "channels_last", "onnxruntime"]
    assert all(len(result["steps_ms"]) == 2 for result in inference["results"].values())
    # tanh and the linear layer share one saved tensor of 8 x 32 x 16 x 16 floats.
    assert training["results"]["stock"]["saved_mib"] == pytest.approx(0.25, rel=0.01)
    assert inference["results"]["ours"]["error"] < 1e-4
    assert "| tiny † | 8×3×16×16 |" in done.stdout
