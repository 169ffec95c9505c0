"""Real processes: killed, and side by side on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.training import archdsl

from archdsl import ArchError
from archdsl.training import Run, processes
from archdsl.training.devices import choose_device

TRAIN = "train tiny.arch --data digits --batch-size 16"


@pytest.fixture(autouse=True)
def children_see_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def rows(folder):
    return [row.model_dump(exclude={"seconds"}) for row in Run(folder).metrics]


def assert_same_weights(first, second, **tolerance):
    states = [Run(folder).to_torch().state_dict() for folder in (first, second)]
    torch.testing.assert_close(*states, **tolerance)


def in_two(launcher, line):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = {
        "torchrun": "torch.distributed.run --nproc-per-node 2 "
        "--master-addr 127.0.0.1 --master-port",
        # Accelerate starts several CPU processes only through MPI, or through this, its torchrun.
        "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 "
        "--main_process_ip 127.0.0.1 --main_process_port",
    }[launcher]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    done = subprocess.run(
        [sys.executable, "-m", *f"{launch} {port} -m archdsl {line}".split()],
        env={**os.environ, "GLOO_SOCKET_IFNAME": loopback},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr("torch.accelerator.is_available", lambda: True)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr("torch.accelerator.device_count", lambda: 2)


def test_the_device_is_the_one_asked_for(two_gpus, monkeypatch):
    assert [str(choose_device(name)) for name in (None, "cpu", "cuda:1")] == [
        "cuda",
        "cpu",
        "cuda:1",
    ]
    with pytest.raises(ArchError, match="choose cpu, cuda, cuda:0 or cuda:1"):
        choose_device("cuda:2")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "True")
    with processes.launched():
        assert processes.accelerator("auto").device.type == "cpu"
    with pytest.raises(ArchError, match="for CPUs only"):
        choose_device("cuda")


@pytest.mark.parametrize(
    ("environment", "option", "message"),
    [
        ("ACCELERATE_USE_CPU=True MASTER_ADDR=127.0.0.1", "", "has started only one"),
        ("WORLD_SIZE=2", "--device cpu", "has no RANK"),
        ("SLURM_STEP_NUM_TASKS=4", "", "each would work alone"),
        ("OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1", "", "cannot join on `cuda`"),
        ("WORLD_SIZE=2 RANK=0 LOCAL_RANK=0", "--device cuda:1", "cannot share `cuda:1`"),
        ("WORLD_SIZE=4 RANK=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=4", "", "need a GPU each"),
        ("ACCELERATE_USE_FSDP=true", "", "asks for FSDP"),
    ],
)
def test_a_launch_that_would_not_be_distributed_is_refused(
    two_gpus, environment, option, message, monkeypatch, capsys
):
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    assert archdsl(f"{TRAIN} {option}") == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_killed_process_resumes_to_the_result_of_an_unbroken_one(monkeypatch):
    line = f"{TRAIN} --epochs 20 -o"
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    command = [sys.executable, "-m", "archdsl", *line.split(), "killed"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(message.startswith("epoch  2/20") for message in process.stderr)
        process.kill()
    assert 2 <= len(rows("killed")) < 20
    Path("tiny.arch").rename("kept.arch")
    assert archdsl("train --resume killed") == 0
    assert archdsl(line.replace("tiny", "kept"), "whole") == 0
    assert rows("killed") == rows("whole")
    assert_same_weights("killed", "whole", rtol=0, atol=0)


def test_two_processes_count_each_test_image_once(capsys):
    done = in_two("torchrun", f"{TRAIN} --epochs 2")
    assert "device: 2 × cpu" in done.stderr
    assert (done.stdout.count("test accuracy"), os.listdir("runs")) == (1, ["tiny"])
    last = Run("runs/tiny").metrics[-1]
    assert last.test_images == 37
    assert b"<svg" in Path("runs/tiny/curves.svg").read_bytes()
    # One process, with the saved batch norm statistics, finds what the two found between them.
    assert archdsl("evaluate runs/tiny") == 0
    correct = round(37 * last.test_accuracy)
    assert f"({correct} of 37 images), loss {last.test_loss:.4f}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "launcher", ["torchrun", pytest.param("accelerate", marks=pytest.mark.slow)]
)
def test_two_processes_resume_a_run_and_take_the_steps_of_one(launcher, monkeypatch):
    Path("tiny.arch").write_text(
        "network N {\n input 1x8x8\n conv(4, 3) -> tanh -> flatten -> linear(10)\n}"
    )
    line = f"{TRAIN} --epochs 2 --lr 0.01 --precision fp32 -o"
    assert archdsl(line, "one") == 0

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Run, "write_metrics", interrupt)
    assert archdsl(line, "two") == 130
    assert "resuming after epoch 1" in in_two(launcher, "train --resume two").stderr
    assert rows("two") == [pytest.approx(row, abs=1e-4) for row in rows("one")]
    assert_same_weights("one", "two", rtol=1e-3, atol=1e-4)
