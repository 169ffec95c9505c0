"""Small data sets that a network can learn in a second, and the command line run in process."""

import gzip
import json
import struct
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

from archdsl.cli.main import main
from archdsl.training import Run

SPEC = """\
network Tiny(classes = 7, width = 8) {
  input 3x16x16
  body: conv(width, 3) -> bn -> relu -> basic(width, stride = 2, shortcut = A)
  head: global_avg_pool -> flatten -> dropout(0.1) -> linear(classes)
}
"""


def pictures(count, classes=10, side=8):
    """Noisy stripes whose brightness tells the class. The noise does not depend on a library."""
    labels = np.arange(count) % classes
    cells = np.arange(count * side * side).reshape(count, side, side)
    noise = (cells * cells * 7919 + cells * 31) % 1009 % 16
    stripes = np.arange(side)[:, None] % 2
    level = labels[:, None, None] * (230 // classes)
    return (np.where(stripes, level, 230 - level) + noise).astype(np.uint8), labels.astype(np.uint8)


def write_idx(folder, train=160, test=37, zipped=True):
    folder.mkdir(parents=True, exist_ok=True)
    pixels, labels = pictures(train + test)
    for part, rows in (("train", slice(train)), ("t10k", slice(train, None))):
        for name, array in (("images-idx3", pixels[rows]), ("labels-idx1", labels[rows])):
            data = struct.pack(f">2x2B{array.ndim}I", 8, array.ndim, *array.shape) + array.tobytes()
            path = folder / f"{part}-{name}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(data) if zipped else data)
    return folder


def write_folder(folder, classes=("cat", "dog"), each=10, skip=0, suffix=".png", change=None):
    """`skip` leaves out the first images of each class, so that two folders can have none alike."""
    pixels, labels = pictures((skip + each) * len(classes), len(classes))
    for number in range(skip * len(classes), len(labels)):
        array = change(pixels[number]) if change else pixels[number]
        (folder / classes[labels[number]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(folder / classes[labels[number]] / f"{number}{suffix}")
    return folder


def archdsl(line, *more):
    """The exit status of a command."""
    return main([*line.split(), *map(str, more)])


def stopped_after_an_epoch(line, *more):
    """Interrupts a training between its first epoch's checkpoint and that epoch's other files."""
    with mock.patch("archdsl.training.jobs._publish", side_effect=KeyboardInterrupt):
        assert archdsl(line, *more) == 130


def evaluated(capsys, line):
    capsys.readouterr()
    assert archdsl(f"evaluate {line} --format json") == 0
    return json.loads(capsys.readouterr().out)


def result(folder):
    """All that a run has reached, apart from the time that it took."""
    state = {k: v.tolist() for k, v in load_file(Path(folder, "checkpoint.safetensors")).items()}
    weights = {k: v.tolist() for k, v in load_file(Run(folder).weights).items()}
    return state, weights, [row.model_dump(exclude={"seconds"}) for row in Run(folder).metrics]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
