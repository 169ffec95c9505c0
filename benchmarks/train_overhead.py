"""How much of a ResNet-20 training step in `archdsl train` is not the step itself.

    python benchmarks/train_overhead.py [--data fashion-mnist] [--steps 12] [--rounds 3]

The overhead is measured in two ways. One is the time of the real loop outside its passes and its
update: loading, augmentation, the schedule, the metrics and the progress bar. The other, which is
noisier but leaves nothing out, compares that loop with a bare one over a batch that is ready.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch.nn.functional import cross_entropy

import archdsl
from archdsl.training import jobs, processes, trainer
from archdsl.training.datasets import open_data


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(function, *arguments):
    start = now()
    function(*arguments)
    return now() - start


def bare_loop(real):
    batch = next(real.feeder.train(real.train_images, real.recipe, 0))
    start = now()
    for _ in range(real.steps):
        cross_entropy(real.model(batch.inputs), batch.labels).backward()
        real.optimizer.step()
        real.optimizer.zero_grad()
    return now() - start


def real_loop(real):
    """The time of an epoch's training, and the part of it between one step and the next."""
    marks = []
    hooks = [
        real.scorer.register_forward_pre_hook(lambda *_: marks.append(-time.perf_counter())),
        real.optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter())),
    ]
    total = timed(real.train, 1)
    for hook in hooks:
        hook.remove()
    return total, total - sum(marks)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", default="fashion-mnist")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    # The bar is drawn even without a terminal, so that it is paid for.
    trainer.progress = lambda batches, _, **options: trainer.tqdm(batches, leave=False, **options)
    with processes.launched(), tempfile.TemporaryDirectory() as scratch:
        data = open_data(args.data)
        options = {"subset": 128 * args.steps, "test_subset": 128, "epochs": 1, "precision": "fp32"}
        job = "resnet20", archdsl.load("resnet20"), data, options
        folder, row = jobs.start(*job, Path(scratch))
        real = jobs.prepare(*job).trainer
        rounds = [(bare_loop(real), *real_loop(real)) for _ in range(args.rounds)]
        saving = median(timed(jobs.save, folder, real, [row]) for _ in range(args.rounds))

    bare, whole, between = (
        1000 * median(times) / real.steps for times in zip(*rounds, strict=True)
    )
    saving *= 1000 / (len(data.train(real.train_images.shape, None)) // 128)
    device = real.accelerator.device
    where = torch.cuda.get_device_name() if device.type == "cuda" else device.type
    print(f"ResNet-20, batch 128, fp32, {where}, {torch.get_num_threads()} threads; ms per step")
    print(f"  bare loop                       {bare:8.2f}")
    print(f"  archdsl train                   {whole:8.2f}  {whole / bare - 1:+.1%}")
    if device.type == "cpu":  # A GPU works on while the CPU is between steps.
        print(f"  of which between steps          {between:8.2f}  {between / whole:.2%}")
    print(f"  saving, spread over a full epoch {saving:7.2f}  {saving / whole:.2%}")


if __name__ == "__main__":
    main()
