"""Small data sets that a network can learn in a second, and the command line run in process."""

import gzip
import struct

import numpy as np
from PIL import Image

from archdsl.cli.main import main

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


def write_folder(folder, classes=("cat", "dog"), each=10):
    pixels, labels = pictures(each * len(classes), len(classes))
    for number, (array, label) in enumerate(zip(pixels, labels, strict=True)):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(array).save(folder / classes[label] / f"{number}.png")
    return folder


def archdsl(line, *more):
    """The exit status of a command."""
    return main([*line.split(), *map(str, more)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
