import hashlib
import pickle
import shutil
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from support.training import contents, write_idx
from torchvision import datasets

from archdsl import ArchError
from archdsl.training.datasets import open_data


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def everything(images):
    return images.pixels(torch.arange(len(images)))


@pytest.fixture
def server(workplace, monkeypatch):
    """The address of `served/`, on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=workplace / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as http:
        thread = threading.Thread(target=http.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{http.server_port}/"
        http.shutdown()
        thread.join()


def write_cifar(kind, root, monkeypatch):
    """Files in the published layout, whose checksums torchvision is told to expect."""
    home, random = root / kind.base_folder, np.random.default_rng(0)
    home.mkdir(parents=True)
    count, key = (10, "labels") if kind is datasets.CIFAR10 else (100, "fine_labels")
    for listing in ("train_list", "test_list"):
        names = [name for name, _ in getattr(kind, listing)]
        for name in names:
            pixels = random.integers(0, 256, (6, 3072), np.uint8)
            labels = random.integers(0, count, 6).tolist()
            (home / name).write_bytes(pickle.dumps({"data": pixels, key: labels}))
        monkeypatch.setattr(kind, listing, [[name, md5(home / name)] for name in names])
    meta = home / kind.meta["filename"]
    meta.write_bytes(pickle.dumps({kind.meta["key"]: [f"c{n}" for n in range(count)]}))
    monkeypatch.setattr(kind, "meta", {**kind.meta, "md5": md5(meta)})
    return home


def test_gzipped_files_are_read_as_torchvision_reads_them_and_left_alone(workplace):
    before = contents(workplace / "digits")
    data = open_data("digits")
    write_idx(workplace / "root/MNIST/raw", zipped=False)
    for images, train in ((data.train, True), (data.test, False)):
        reference = datasets.MNIST("root", train)
        assert torch.equal(everything(images((1, 8, 8), {}))[:, 0], reference.data)
        assert torch.equal(images((1, 8, 8), {}).labels, reference.targets)
    assert open_data("root").fingerprint == data.fingerprint
    assert contents(workplace / "digits") == before


def test_digits_are_not_flipped_but_clothes_are(workplace):
    write_idx(workplace / "a/fashion-mnist")
    write_idx(workplace / "b/FashionMNIST/raw")
    assert not open_data("digits").may_flip
    for where in (["a/fashion-mnist"], ["b"], ["b/FashionMNIST"], ["Fashion_MNIST", "digits"]):
        data = open_data(*where)
        assert (data.name, data.may_flip, data.classes[1]) == ("fashion-mnist", True, "Trouser")


def test_a_folder_with_two_data_sets_needs_a_choice(workplace):
    write_idx(workplace / "root/MNIST/raw")
    write_idx(workplace / "root/FashionMNIST/raw")
    with pytest.raises(ArchError, match="holds Fashion-MNIST and MNIST"):
        open_data("root")
    assert open_data("mnist", "root").name == "mnist"


def test_a_system_copy_saves_the_download(workplace):
    write_idx(workplace / "system/fashion-mnist")
    assert open_data("fashion-mnist").size == (8, 8)
    assert not (workplace / "cache").exists()


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
def test_cifar_is_read_as_torchvision_reads_it(name, workplace, monkeypatch):
    kind = getattr(datasets, name.upper())
    home = write_cifar(kind, workplace / "root", monkeypatch)
    for data in (open_data("root"), open_data(str(home)), open_data(name, "root")):
        images, (picture, label) = data.train((3, 32, 32), {}), kind("root")[4]
        assert np.array_equal(everything(images)[4].permute(1, 2, 0), picture)
        assert (data.name, images.labels[4]) == (name, label)
        assert len(data.classes) == int(name.removeprefix("cifar"))


def test_a_cifar_file_that_is_not_the_published_one_is_never_unpickled(workplace, monkeypatch):
    home = write_cifar(datasets.CIFAR10, workplace / "root", monkeypatch)
    (home / "data_batch_1").write_bytes(pickle.dumps("something else"))
    monkeypatch.delattr(pickle, "load")
    with pytest.raises(ArchError, match="not the published one"):
        open_data("root")


def test_mnist_is_downloaded_once_and_a_failure_leaves_nothing(workplace, server, monkeypatch):
    served = write_idx(workplace / "served")
    resources = [(name, md5(served / name)) for name, _ in datasets.MNIST.resources]
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server])
    monkeypatch.setattr(datasets.MNIST, "resources", [*resources, ("absent.gz", "0")])
    with pytest.raises(ArchError, match=r"(?s)cannot download MNIST.*404.*--data-dir"):
        open_data("mnist")
    assert {path.name for path in (workplace / "cache/archdsl").iterdir()} <= {".mnist.lock"}
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    assert open_data("mnist").fingerprint == open_data("digits").fingerprint
    shutil.rmtree(served)
    assert open_data("mnist").title == "MNIST"


def test_one_downloads_while_the_others_wait(workplace, server, monkeypatch, capsys):
    served = write_idx(workplace / "served")
    resources = [(name, md5(served / name)) for name, _ in datasets.MNIST.resources]
    monkeypatch.setattr(datasets.MNIST, "mirrors", [server])
    monkeypatch.setattr(datasets.MNIST, "resources", resources)
    (left := workplace / "cache/archdsl/.mnist.part/MNIST/raw").mkdir(parents=True)
    (left / "train-images-idx3-ubyte").write_text("the start of a download that was killed")
    download, downloads = datasets.MNIST.download, []

    def slow_download(self):
        downloads.append(time.sleep(0.2))
        download(self)

    monkeypatch.setattr(datasets.MNIST, "download", slow_download)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(open_data, ["mnist"] * 3))
    assert len(downloads) == 1
    assert {data.fingerprint for data in found} == {open_data("digits").fingerprint}
    assert "waiting for another process to download MNIST" in capsys.readouterr().err


def test_cifar_is_downloaded(workplace, server, monkeypatch):
    home = write_cifar(datasets.CIFAR10, workplace / "served", monkeypatch)
    with tarfile.open(archive := home.parent / "c.tar.gz", "w:gz") as tar:
        tar.add(home, home.name)
    monkeypatch.setattr(datasets.CIFAR10, "url", server + archive.name)
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(archive))
    assert open_data("CIFAR-10").fingerprint == open_data("served").fingerprint


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda b: b"", lambda b: b[::-1]])
def test_a_damaged_file_is_named(workplace, zipped, damage):
    path = next(write_idx(workplace / "bad", zipped=zipped).glob("t10k-images*"))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ArchError, match=path.name):
        open_data("bad")


def test_missing_data_is_explained():
    Path("empty").mkdir()
    Path("digits/t10k-labels-idx1-ubyte.gz").unlink()
    for arguments, message in [
        (["digits"], "cannot read .*t10k-labels"),
        (["cifar1O"], "did you mean `cifar10`"),
        (["cifar10", "empty"], "files of CIFAR-10 are not in"),
        (["digits", "empty"], "--data-dir goes with the name"),
        (["empty"], "no class folder"),
    ]:
        with pytest.raises(ArchError, match=message):
            open_data(*arguments)
