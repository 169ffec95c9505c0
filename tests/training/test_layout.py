"""Folders and label lists as people have them. The files are empty, as only names are read."""

import os
from pathlib import Path

import pytest

from archdsl import ArchError
from archdsl.training.layout import find_layout


def make(paths, texts=None, root="data"):
    for path in paths.split():
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).touch()
    for path, text in (texts or {}).items():
        Path(root, path).parent.mkdir(parents=True, exist_ok=True)
        Path(root, path).write_bytes(text if isinstance(text, bytes) else text.encode())
    return os.path.abspath(root)


def read(root):
    """`a:cat b:dog | c:cat`: each training image's stem and class, and then each test image's."""
    layout = find_layout(root)
    return " | ".join(
        " ".join(sorted(f"{Path(path).stem}:{label}" for path, label in part.items()))
        for part in (layout.train, layout.test)
    ).strip()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        *[("Train", "Test"), ("Training", "Testing"), ("TRAIN", "VAL"), ("train", "Validation")],
        *[("training_set", "test_set"), ("trainset", "testset"), ("train2017", "val2017")],
        *[("TrainData", "DevData"), ("train_val", "eval"), ("pets-train", "pets-test")],
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "valid/images"),
        ("archive/pets/train", "archive/pets/test"),
        ("train/train", "train/test"),
    ],
)
def test_splits_go_by_any_usual_name(train, test):
    root = make(f"{train}/cat/a.png {train}/dog/b.png {test}/cat/c.png {test}/dog/d.png")
    assert read(root) == "a:cat b:dog | c:cat d:dog"


TRAIN = "train/cat/a.png train/dog/b.png"


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (f"{TRAIN} valid/cat/c.png test/d.png", "a:cat b:dog | c:cat"),
        (f"{TRAIN} valid/cat/c.png test/unknown/d.png", "a:cat b:dog | c:cat"),
        (f"{TRAIN} valid/cat/c.png test/dog/d.png", "a:cat b:dog | d:dog"),
        (f"{TRAIN} test/d.png", "a:cat b:dog |"),
        (f"{TRAIN} test/cat/c.png train_extra/cat/e.png more/f.png", "a:cat b:dog | c:cat"),
        (f"{TRAIN} __MACOSX/train/cat/a.png", "a:cat b:dog |"),
        ("cat/train/a.png cat/test/c.png dog/train/b.png", "a:cat b:dog | c:cat"),
        ("Test/cat/c.png Test/dog/d.png", "| c:cat d:dog"),
        ("bus/a.png train/b.png", "a:bus b:train |"),
        ("bus/images/a.png train/images/b.png", "a:bus b:train |"),
        ("bullet_train/a.png test_tube/b.png ox/c.png", "a:bullet_train b:test_tube c:ox |"),
        ("train/bus/a.png train/test/b.png train/train/c.png", "a:bus b:test c:train |"),
        ("cat/2019/a.png cat/2020/b.png dog/park/c.png", "a:cat b:cat c:dog |"),
    ],
)
def test_folders(paths, expected):
    assert read(make(paths)) == expected


@pytest.mark.parametrize(
    ("paths", "named"),
    [
        ("Train/a.png Test/b.png", "`Test` and `Train`"),
        ("train/a.png test/b.png extra/c.png", "`test` and `train`"),
        ("A/cat/a.png A/dog/b.png B/cat/c.png B/dog/d.png", "`A` and `B`"),
        (f"{TRAIN} other/c.png", "`train` and `other`"),
        ("cat/a.png dog/b.png test/c.png", "`test`, `cat` and `dog`"),
        (f"{TRAIN} val/cat/c.png valid/cat/d.png", "`val` or `valid`"),
        ("train_cats/a.png train_dogs/b.png test_cats/c.png", "`train_cats` or `train_dogs`"),
        ("images/a.png masks/a.png", "has no class folders"),
        (f"{TRAIN} test/Cat/c.png test/Dog/d.png", "did you mean `cat`"),
        (f"{TRAIN} train/eel/photo.heic", "eel` has no images"),
    ],
)
def test_folders_that_are_unclear_are_named(paths, named):
    with pytest.raises(ArchError, match=named):
        find_layout(make(paths))


def test_images_that_are_not_used_are_counted():
    root = make(f"{TRAIN} val/cat/c.png test/d.png test/e.png")
    assert find_layout(root).notes == [f"not used: 2 images with no label in `{root}/test`"]


def test_a_link_back_up_is_not_followed():
    root = make("cat/a.png dog/b.png")
    Path(root, "dog/all").symlink_to(root)
    assert read(root) == "a:cat b:dog |"


@pytest.mark.parametrize(
    "text",
    [
        "file,label\na.png,cat\nb b.png,big dog\n",
        "\ufeffFile Name;Class\r\na.png;cat\r\n;\r\nb b.png;big dog\r\n",
        "a.png\tcat\nb b.png\tbig dog",
        "a.png cat\nb b.png   big dog\n",
        "a.png cat 0 0 7 7\nb b.png big dog 1 1 6 6\n",
        "cat,a.png\nbig dog,b b.png\n",
        "id,breed\na,cat\nb b,big dog\n",
        'Pets, 2024\n\n"Datei", "Klasse"\n"a.png", "cat "\n"b b.png", "big dog"\n',
        ",path,width,class_id,class_name\n0,images/a.png,8,0,cat\n1,images/b b.png,8,1,big dog\n",
        ",image,kind\n0,C:\\pets\\images\\A.PNG,cat\n1,/home/images/b b.png,big dog\n",
        "sep=|\nfile|label\na.png|cat\nfile|label\nb b.png|big dog\na.png|cat\n",
        "Pets\t\t\na.png\tcat\t1E+01\nb b.png\tbig dog\t2.5\n",
        "# exported\na.png,640,480,cat\nb b.png,640,480,big dog\n",
    ],
)
def test_a_list_as_people_save_it(text):
    root = make("images/a.png", {"images/b b.png": "", "labels.csv": text})
    assert read(root) == read(f"{root}/labels.csv") == "a:cat b b:big dog |"


FLAT = "train/a.png train/b.png test/c.png"
LISTS = {"train.txt": "a.png cat\nb.png dog", "val.txt": "c.png cat"}


@pytest.mark.parametrize(
    ("paths", "texts"),
    [
        (
            "train/cat/images/a.png train/dog/images/b.png val/images/c.png test/images/d.png",
            {"val/val_annotations.txt": "c.png\tcat\t0\t0\t7\t7", "words.txt": "cat\tCat"},
        ),
        (FLAT, {"trainLabels.csv": "id,y\na,cat\nb,dog", "testLabels.csv": "id,y\nc,cat"}),
        (FLAT, {"labels.csv": "train/a.png,cat\ntrain/b.png,dog\ntest/c.png,cat"}),
        (FLAT, {"train/metadata.csv": "a.png,cat\nb.png,dog", "test/metadata.csv": "c.png,cat"}),
        ("a.png b.png c.png", LISTS),
        ("x/a.png x/b.png x/c.png", {**LISTS, "test.txt": "d.png", "classes.txt": "cat\ndog"}),
        ("a.png b.png c.png", {"pets.csv": "id,y,split\na,cat,train\nb,dog,Train\nc,cat,val"}),
        ("cat/a.png cat/c.png dog/b.png", {"train.txt": "a 0\nb 1", "test.txt": "cat/c.png 0"}),
        (f"{TRAIN} test/cat/c.png", {"train.txt": "a.png 0\ngone.png 1", "labels.txt": b"\xe9"}),
    ],
)
def test_lists_and_splits(paths, texts):
    assert read(make(paths, texts)) == "a:cat b:dog | c:cat"


def test_a_sample_submission_labels_nothing():
    texts = {"train.csv": "id,y\na,cat\nb,dog", "sample_submission.csv": "id,y\nc,cat"}
    assert read(make(FLAT, {**texts, "test.csv": "id,y\nc,"})) == "a:cat b:dog |"


def test_a_test_list_with_other_columns_labels_nothing():
    texts = {"train.csv": "id,age,label\na,3,cat\nb,4,dog", "test.csv": "id,age,sex\nc,5,f"}
    assert read(make(FLAT, texts)) == "a:cat b:dog |"


@pytest.mark.parametrize(
    "texts",
    [{"train.txt": "a.png cat\nc.png dog"}, {"labels.txt": "train/a.png cat\ntrain/c.png dog"}],
)
def test_a_missing_image_is_not_taken_for_its_namesake_elsewhere(texts):
    with pytest.raises(ArchError, match=r"line 2 of .* no such image"):
        find_layout(make(FLAT, texts))


def test_a_whole_number_is_one_class_however_it_is_written():
    root = make("a.png b.png c.png d.png", {"labels.csv": "a;10\nb;10,0\nc;1.0E+01\nd;1.10"})
    assert read(root) == "a:10 b:10 c:10 d:1.10 |"


def test_numbers_are_told_apart_and_keep_their_order():
    rows = "".join(f"{(n + 1) % 11},{n}\n" for n in range(11))
    root = make(" ".join(f"{n}.png" for n in range(11)), {"train.csv": f"label,id\n{rows}"})
    layout = find_layout(root)
    assert layout.classes == [str(n) for n in range(11)]
    assert layout.train[f"{root}/3.png"] == "4"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,cat\ngone.png,dog", "line 2 of .* names `gone.png`, and there is no such"),
        ("gone.png,dog\na.png,cat", "line 1 of .* names `gone.png`"),
        ("gone,dog\na,cat", "line 1 of .* names `gone`"),
        ("a.png,cat\nc.png,dog", "names `c.png`, which may be"),
        ("a.png,cat\nb.png,", "line 2 of .* has no label"),
        ("a.png,1\nb.png,#N/A", "line 2 of .* has no label"),
        ("a.png,cat\nb.png,dog,big", "line 2 of .* has more columns"),
        ("a.png,cat\na.png,dog", "is `cat` on line 1 .* and `dog` on line 2"),
        ("a.png,cat\nb.png,Cat", "has the label `cat`, and line 2"),
        ("file,cat,dog\na.png,1,0\nb.png,0,1", "the label may be `cat` or `dog`"),
        ("file,label,split\na.png,cat,train\nb.png,dog,tarin", "line 3 .* `tarin` for a split"),
        ("a.png,café\nb.png,thé".encode("cp1252"), "is not UTF-8"),
        ("a.png,cat\nb.png,dog".encode("utf-16-le"), "is not UTF-8"),
        ("x.png,cat\ny.png,dog", "no line of `labels.csv` names one"),
    ],
)
def test_a_line_that_is_unclear_is_named(text, message):
    root = make("a.png b.png images/c.png more/c.png", {"labels.csv": text})
    with pytest.raises(ArchError, match=message):
        find_layout(root)


def test_a_list_that_disagrees_with_the_folders_needs_a_choice():
    root = make("p1/a.png p1/b.png p2/c.png", {"labels.csv": "a,cat\nb,dog\nc,cat"})
    with pytest.raises(ArchError, match=r"(?s)disagree.*--data .*labels\.csv"):
        find_layout(root)
    assert read(f"{root}/labels.csv") == "a:cat b:dog c:cat |"


BY_CLASS = "images/cat/a.jpg images/cat/c.jpg images/dog/b.jpg images/dog/d.jpg"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"meta/train.txt": "cat/a\ndog/b", "meta/test.txt": "cat/c\n"}, "a:cat b:dog | c:cat"),
        ({"TestImages.txt": "cat/c.jpg\r\ndog/d.jpg\r\n"}, "a:cat b:dog | c:cat d:dog"),
        ({"images/val.txt": "c.jpg", "train.txt": "a.jpg\nb.jpg\nc.jpg"}, "a:cat b:dog | c:cat"),
        ({"test1.txt": "cat/c", "test2.txt": "dog/d"}, "a:cat b:dog c:cat d:dog |"),
        ({"test.txt": "some note"}, "a:cat b:dog c:cat d:dog |"),
    ],
)
def test_lists_of_names_split_class_folders(texts, expected):
    assert read(make(BY_CLASS, texts)) == expected


def test_an_accent_is_the_same_however_it_is_stored():
    root = make("train/\xe9/a.png train/dog/b.jfif test/e\u0301/c.png test/dog/d.png")
    assert read(root) == "a:\xe9 b:dog | c:\xe9 d:dog"


def test_images_in_formats_that_are_not_read_are_counted():
    (note,) = find_layout(make(f"{TRAIN} train/cat/c.HEIC train/dog/d.dcm train/Thumbs.db")).notes
    assert note.startswith("not used: 2 images in a format that is not read")
