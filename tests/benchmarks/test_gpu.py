import json
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def test_a_rehearsal_on_the_cpu_reports_what_ran_and_what_did_not(tmp_path):
    options = "--device cpu --no-tests --rows lenet5:2:fp32 --contenders ours reduce_overhead"
    command = [sys.executable, SCRIPT, *options.split(), "--json", tmp_path / "run.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    [case] = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert len(case["results"]["ours"]["steps_ms"]) == 5
    assert "| lenet5 † | 2×1×32×32 |" in done.stdout
    assert done.stdout.endswith("lenet5:2:fp32 reduce_overhead.\n")
