from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.training import archdsl, write_folder

from archdsl import ArchError
from archdsl.training import Run
from archdsl.training.datasets import open_data


def decoded(image, name, shape=(3, 4, 4), **options):
    """The pixels that training gets for an image saved under this name."""
    write_folder(Path("one/train"), each=1)
    Path("one/test/cat").mkdir(parents=True)
    image.save(f"one/test/cat/{name}", **options)
    return open_data("one").test(shape, {}).pixels(torch.tensor([0]))[0]


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (9, 5), 90), "grey.PNG", (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "bits.bmp", (255, 255, 255)),
        (Image.new("RGB", (300, 200), (200, 100, 0)), "photo.JPEG", (200, 100, 0)),
        (Image.new("CMYK", (7, 7), (255, 0, 0, 0)), "print.jpg", (0, 255, 255)),
        (Image.new("RGBA", (2, 30), (255, 0, 0, 255)), "opaque.png", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "clear.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 128)), "half.png", (127, 127, 127)),
        (Image.new("RGB", (4, 4), (0, 51, 204)).convert("P"), "palette.gif", (0, 51, 204)),
        (Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), "deep.png", (100, 100, 100)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_kind_of_image_keeps_its_colour(image, name, colour):
    expected = torch.tensor(colour)[:, None, None].expand(3, 4, 4)
    assert (decoded(image, name) - expected).abs().max() <= 2


def test_a_photo_is_turned_as_its_camera_says():
    pixels, exif = np.zeros((4, 4), np.uint8), Image.Exif()
    pixels[0], exif[0x0112] = 255, 6
    result = decoded(Image.fromarray(pixels), "turned.png", (1, 4, 4), exif=exif)
    assert np.array_equal(result[0], np.rot90(pixels, -1))


def test_a_wide_image_is_cropped_about_its_centre_not_squeezed():
    pixels = np.zeros((8, 24), np.uint8)
    pixels[:, 8:16] = 200
    assert (decoded(Image.fromarray(pixels), "wide.png") == 200).all()


def test_the_input_follows_a_shared_size_or_else_keeps_the_specs(capsys):
    write_folder(Path("pets"))
    assert archdsl("train tiny.arch --data pets --epochs 1 -o grey") == 0
    assert "input = 1x8x8, classes = 2" in capsys.readouterr().err
    Image.new("RGBA", (40, 11), "red").save("pets/cat/odd.PNG")
    assert archdsl("train tiny.arch --data pets --epochs 1 -o mixed") == 0
    assert "scaled and cropped to 16x16" in capsys.readouterr().err
    assert Run("mixed").settings.data.shape == (3, 16, 16)


def test_a_tenth_of_each_class_is_held_out_and_clutter_is_ignored():
    root = write_folder(Path("vehicles"), ("bus", "test_tube", "train"), each=20)
    for clutter in ("bus/._0.png", "bus/notes.txt", "bus/.thumbs/0.png", ".cache/0.png"):
        (root / clutter).parent.mkdir(exist_ok=True)
        (root / clutter).write_text("not an image")
    data = open_data("vehicles")
    train, test = data.train((1, 8, 8), {}), data.test((1, 8, 8), {})
    assert data.classes == ("bus", "test_tube", "train")
    assert (train.labels.bincount().tolist(), test.labels.bincount().tolist()) == (
        [18] * 3,
        [2] * 3,
    )
    assert not set(train.paths) & set(test.paths)


def test_a_test_folder_that_lacks_a_class_keeps_the_training_numbers():
    write_folder(Path("pets/train"), ("cat", "dog", "eel"))
    write_folder(Path("pets/val"), ("cat", "eel"), each=1)
    assert open_data("pets").test((1, 8, 8), {}).labels.tolist() == [0, 2]
    write_folder(Path("pets/val"), ("fox",))
    with pytest.raises(ArchError, match="fox` is a class that has no training images"):
        open_data("pets")


@pytest.mark.parametrize("kept", [0, 60])
def test_an_unreadable_image_is_named_before_a_run_is_made(kept, capsys):
    path = write_folder(Path("pets")) / "dog/7.png"
    path.write_bytes(path.read_bytes()[:kept])
    assert archdsl("train tiny.arch --data pets -o run") == 1
    assert f"cannot read the image `{path.absolute()}`" in capsys.readouterr().err
    assert not Path("run").exists()


def test_images_too_many_for_memory_give_the_same_run(monkeypatch):
    write_folder(Path("pets"))
    command = "train tiny.arch --data pets --epochs 1 --batch-size 4 -o"
    assert archdsl(command, "kept") == 0
    monkeypatch.setattr("archdsl.training.folders.MEMORY_BYTES", 0)
    assert archdsl(command, "streamed") == 0
    torch.testing.assert_close(
        *(Run(name).to_torch().state_dict() for name in ("kept", "streamed")), rtol=0, atol=0
    )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize(("orientation", "size"), [(3, (4, 6)), (6, (6, 4))])
def test_the_size_of_turned_photographs_is_their_upright_one(suffix, orientation, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in ("cat", "dog"):
        Path("pets", name).mkdir(parents=True)
        Image.new("RGB", (6, 4)).save(f"pets/{name}/a{suffix}", exif=exif)
    assert open_data("pets").size == size
