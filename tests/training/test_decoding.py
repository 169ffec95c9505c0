"""Images of 16 bits or of floats, which use any part of their range."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageOps
from support.training import archdsl, evaluated, write_folder

from archdsl import ArchError
from archdsl.training import Run
from archdsl.training.decoding import decode, measure_levels, read_header

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 5, 3))
COLOUR[0, 0], COLOUR[0, 1] = 0, 255
GREY = COLOUR[..., 0]


def png(path, array):
    Path(path).write_bytes(imagecodecs.png_encode(np.ascontiguousarray(array)))


def ppm(path, array):
    Path(path).write_bytes(b"P6 5 6 65535\n" + array.astype(">u2").tobytes())


def tiff(path, array, **options):
    tifffile.imwrite(path, array, photometric="rgb" if array.ndim == 3 else None, **options)


def planes(path, array):
    tiff(path, array.transpose(2, 0, 1), planarconfig="separate", compression="lzw")


def decoded(path):
    """As a run that trained on this image alone would see it."""
    header = read_header(path)
    levels = {header.deep: measure_levels([path])}
    pixels = decode(path, (1 if header.grey else 3, *header.size), levels)
    return pixels.permute(1, 2, 0).squeeze(2).numpy()


@pytest.mark.parametrize("image", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("write", "change"),
    [
        (png, lambda a: a.astype("u2")),
        (png, lambda a: (a * 257).astype("u2")),
        (png, lambda a: (a + 30000).astype("u2")),
        (tiff, lambda a: a.astype(">u2")),
        (tiff, lambda a: (8 * a - 1024).astype("i2")),
        (tiff, lambda a: (a * 2**24).astype("u4")),
        (tiff, lambda a: (a / 255).astype("f4")),
        (tiff, lambda a: a.astype("f2")),
        (tiff, lambda a: (a - 100) * 1e-9),
    ],
)
def test_a_deep_image_is_the_picture_that_its_8_bit_form_is(image, write, change):
    write("deep.img", change(image))
    np.testing.assert_allclose(decoded("deep.img"), image / 255, atol=1e-6)


@pytest.mark.parametrize("write", [ppm, planes])
def test_other_ways_to_store_deep_colour(write):
    write("deep.img", COLOUR.astype("u2"))
    np.testing.assert_allclose(decoded("deep.img"), COLOUR / 255, atol=1e-6)


def test_every_one_of_16_bits_counts():
    png("ramp.png", np.arange(2**16, dtype="u2").reshape(256, 256))
    assert len(np.unique(decoded("ramp.png"))) == 2**16


def test_hot_pixels_and_missing_values_do_not_hide_the_rest():
    clean = np.tile(GREY, (8, 8)).astype("f4")
    values = clean.copy()
    values[0, :5] = 65535, 30000, -3.4e38, np.nan, np.inf
    tiff("hot.tif", values)
    result = decoded("hot.tif")
    np.testing.assert_allclose(result[1:], clean[1:] / 255, atol=1e-6)
    assert 10 > result[0, 0] > result[0, 1] > 1
    assert -100 < result[0, 2] < 0
    assert result[0, 3:5].tolist() == [0, 1]


def test_deep_transparency_is_laid_over_white():
    alpha = np.full_like(GREY, 65535)
    alpha[3] = 0
    png("clear.png", np.dstack([COLOUR, alpha]).astype("u2"))
    expected = np.where(alpha[..., None], COLOUR / 255, 1)
    np.testing.assert_allclose(decoded("clear.png"), expected, atol=1e-6)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_image_is_turned_as_pillow_turns_one(orientation):
    image = Image.fromarray(GREY.astype("u1"))
    image.getexif()[0x0112] = orientation
    tiff("turned.tif", GREY.astype("u2"), extratags=[(0x0112, "H", 1, orientation)])
    expected = np.asarray(ImageOps.exif_transpose(image)) / 255
    np.testing.assert_allclose(decoded("turned.tif"), expected, atol=1e-6)


def test_a_dim_image_keeps_its_signal_in_a_run_on_8_bits():
    png("dim.png", GREY.astype("u2"))
    assert np.array_equal(decode("dim.png", (1, 6, 5), {})[0], GREY)


def test_bands_that_are_not_colours_are_refused():
    bands = np.zeros((4, 4, 5), "u2")
    tifffile.imwrite("bands.tif", bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ArchError, match=r"bands\.tif`: it has 5 bands"):
        read_header("bands.tif")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("write", [png, ppm, planes])
def test_a_deep_file_that_is_cut_short_is_named(write):
    write("whole.img", COLOUR.astype("u2"))
    content = Path("whole.img").read_bytes()
    for length in range(0, len(content) - 30, 7):
        Path("cut.img").write_bytes(content[:length])
        with pytest.raises(ArchError, match=r"cannot read the image `cut\.img`"):
            decoded("cut.img")


def test_classes_that_differ_only_in_brightness_stay_apart_in_training_and_after(capsys):
    def faint(array):
        return np.tile(array[1::2], (2, 1)).astype("f4") * 1e-6

    write_folder(Path("scans"), each=20, suffix=".tif", change=faint)
    assert archdsl("train tiny.arch --data scans --epochs 8 --batch-size 9 --shift 0 -o run") == 0
    assert Run("run").metrics[-1].test_accuracy == evaluated(capsys, "run")["accuracy"] == 1
    write_folder(Path("new"), each=1, skip=20, suffix=".tif", change=faint)
    assert [Run("run").predict(f"new/{name}")[0].label for name in ("cat", "dog")] == ["cat", "dog"]
    assert Run("run").settings.data.levels["float"] == pytest.approx((0, 130e-6), abs=2e-6)
    assert (
        decode("new/cat/40.tif", (1, 8, 8), Run("run").settings.data.levels).dtype == torch.float32
    )
