from pathlib import Path

import pytest
import torch
from support.training import write_folder
from torchvision.transforms.v2 import functional as transforms

from archdsl import ArchError
from archdsl.training.batches import Feeder, augment
from archdsl.training.datasets import open_data
from archdsl.training.images import InMemory
from archdsl.training.records import DataRecord, Recipe

SHAPE = (3, 6, 5)
RECORD = DataRecord.model_construct(shape=SHAPE, mean=(0.1, 0.2, 0.3), std=(0.5, 1.0, 2.0))
RECIPE = Recipe.model_construct(shift=2, flip=True)


def numbered(count):
    """Images whose labels are their numbers."""
    torch.manual_seed(0)
    pixels = torch.randint(256, (count, *SHAPE), dtype=torch.uint8)
    return InMemory(pixels, torch.arange(count), SHAPE)


def feeder(rank=0, processes=1, batch_size=12):
    return Feeder(RECORD, batch_size, torch.device("cpu"), rank, processes)


def test_augmentation_is_torchvisions_pad_crop_and_flip_for_each_image():
    pixels = numbered(40).pixels(torch.arange(40))
    corners, flips = torch.randint(5, (40, 2)), torch.rand(40) < 0.5
    results = augment(pixels, 2, corners, flips)
    for image, corner, flip, result in zip(pixels, corners.tolist(), flips, results, strict=True):
        expected = transforms.crop(transforms.pad(image, [2]), *corner, *SHAPE[1:])
        assert torch.equal(result, transforms.horizontal_flip(expected) if flip else expected)


def test_test_images_are_only_normalised():
    images = numbered(5)
    (batch,) = feeder().test(images)
    pixels = images.pixels(torch.arange(5)) / 255
    torch.testing.assert_close(batch.pixels, pixels)
    torch.testing.assert_close(batch.inputs, transforms.normalize(pixels, RECORD.mean, RECORD.std))


@pytest.mark.parametrize(("count", "processes"), [(37, 2), (37, 3), (2, 4)])
def test_each_test_image_goes_to_one_process(count, processes):
    shares = [feeder(rank, processes).test(numbered(count)) for rank in range(processes)]
    seen = [label for share in shares for batch in share for label in batch.labels.tolist()]
    assert sorted(seen) == list(range(count))


def test_processes_share_the_batches_that_one_would_get(monkeypatch):
    monkeypatch.setattr("archdsl.training.batches._VALUES_AT_ONCE", 2000)
    images = numbered(101)
    whole = list(feeder().train(images, RECIPE, 5))
    assert len({label for batch in whole for label in batch.labels.tolist()}) == 96
    for rank in range(3):
        for batch, share in zip(whole, feeder(rank, 3).train(images, RECIPE, 5), strict=True):
            assert torch.equal(share.inputs, batch.inputs[rank::3])
            assert torch.equal(share.labels, batch.labels[rank::3])


def test_an_image_that_a_worker_cannot_read_is_named():
    write_folder(Path("pets"))
    images = open_data("pets").train(SHAPE, {})
    for path in Path("pets/dog").iterdir():
        path.unlink()
    with pytest.raises(ArchError, match=r"^cannot read the image `.*dog"):
        list(feeder().test(images))
