"""A folder of images by class, with or without a split into `train/` and `test/`.

Any mode, size and case of extension is taken. A file that cannot be read is named, never skipped.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from math import ceil, prod
from pathlib import Path

import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor
from torchvision.datasets import folder as by_class
from torchvision.transforms.v2 import functional as transforms

from archdsl.diagnostics import ArchError
from archdsl.training.images import Data, Images, ImageShape, InMemory, fitted

MEMORY_BYTES = 2**31
"""Images that fit in this are decoded once; more are decoded again in every epoch."""
LARGEST_SIDE = 512
"""Above this, a size that all the images share is a camera's, not one that was chosen."""
_TEST_FOLDERS = ("test", "val", "valid", "validation")
_EXTENSIONS = (*by_class.IMG_EXTENSIONS, ".gif", ".avif")
Sample = tuple[str, int]


def open_folder(root: Path) -> Data:
    tests = [root / name for name in _TEST_FOLDERS if (root / name).is_dir()]
    # `train` may also be one class among others, beside `bus` and `ship`.
    is_split = bool(_subfolders(root / "train")) and (bool(tests) or len(_subfolders(root)) == 1)
    home = root / "train" if is_split else root
    classes = _subfolders(home)
    if len(classes) < 2:
        raise ArchError(
            f"`{home}` has {len(classes) or 'no'} class folder, and training needs at least 2",
            "put each class's images in a folder of its name, such as cat/ and dog/",
        )
    train = _samples(home, classes)
    if empty := sorted(set(classes) - {classes[label] for _, label in train}):
        raise ArchError(
            f"`{home / empty[0]}` has no images", f"images end in {' '.join(_EXTENSIONS)}"
        )
    held_out = not (is_split and tests)
    train, test = _hold_out(train) if held_out else (train, _samples(tests[0], classes))
    if not test:
        raise ArchError(
            f"there are no test images in `{root if held_out else tests[0]}`",
            "give the classes at least 2 images each, or fill train/CLASS/ and test/CLASS/",
        )
    digest, sizes, bases = hashlib.sha256(), set(), set()
    for path, _ in (*train, *test):
        with _opened(path) as image:
            sizes.add((image.height, image.width))
            bases.add(Image.getmodebase(image.mode))
        entry = f"{Path(path).relative_to(root).as_posix()}\0{os.path.getsize(path)}\0"
        digest.update(os.fsencode(entry))
    size = min(sizes) if len(sizes) == 1 and max(min(sizes)) <= LARGEST_SIDE else None
    title = f"{root.name}, with a tenth held out" if held_out else root.name
    return Data(
        *(None, str(root), title, tuple(classes), 1 if bases == {"L"} else 3, size),
        may_flip=not all(name.isdecimal() for name in classes) or len(classes) != 10,
        fingerprint=digest.hexdigest(),
        train=partial(_Files, train),
        test=partial(_Files, test),
        everything=partial(_Files, train + test) if held_out else None,
    )


def _subfolders(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.glob("[!.]*") if path.is_dir())


def _samples(folder: Path, classes: Sequence[str]) -> list[Sample]:
    def is_image(path: str) -> bool:
        hidden = any(part.startswith(".") for part in Path(path).relative_to(folder).parts)
        return not hidden and path.lower().endswith(_EXTENSIONS)

    if unknown := sorted(set(_subfolders(folder)) - set(classes)):
        raise ArchError(f"`{folder / unknown[0]}` is a class that has no training images")
    numbers = {name: number for number, name in enumerate(classes)}
    return list(by_class.make_dataset(folder, numbers, is_valid_file=is_image, allow_empty=True))


def _hold_out(samples: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """A tenth of each class is for testing, chosen by name alone so that every run agrees."""
    train: list[Sample] = []
    test: list[Sample] = []
    for _, group in groupby(samples, key=lambda sample: sample[1]):
        members = sorted(group, key=lambda sample: zlib.crc32(os.fsencode(Path(sample[0]).name)))
        count = min(ceil(len(members) / 10), len(members) - 1)
        test += members[:count]
        train += members[count:]
    return train, test


class _Files(Images):
    decodes = True

    def __init__(self, samples: Sequence[Sample], shape: ImageShape) -> None:
        super().__init__(torch.tensor([label for _, label in samples]), shape)
        self._paths = [path for path, _ in samples]

    def _stored(self, indices: Tensor) -> Tensor:
        result = torch.empty(len(indices), *self.shape, dtype=torch.uint8)
        paths = [self._paths[index] for index in indices.tolist()]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for number, pixels in enumerate(pool.map(partial(_decode, shape=self.shape), paths)):
                result[number] = pixels
        return result

    def loaded(self) -> Images:
        if len(self) * prod(self.shape) > MEMORY_BYTES:
            return self
        return InMemory(self.pixels(torch.arange(len(self))), self.labels, self.shape)


@contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        reason = (
            "it is in no known format" if unknown else getattr(error, "strerror", None) or error
        )
        raise ArchError(
            f"cannot read the image `{path}`: {reason}", "remove or replace it"
        ) from None


def _decode(path: str, shape: ImageShape) -> Tensor:
    with _opened(path) as file:
        file.draft(None, (2 * max(shape[1:]),) * 2)  # JPEG can decode at a fraction of its size.
        image = ImageOps.exif_transpose(file)
        if image.mode.startswith("I"):  # Converting 16 bits to 8 would clip them, not scale them.
            image = image.convert("I").point(lambda value: value / 257)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return fitted(
            transforms.pil_to_tensor(image.convert("L" if shape[0] == 1 else "RGB")), shape
        )
