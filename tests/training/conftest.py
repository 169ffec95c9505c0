import pytest
from support.training import SPEC, write_idx


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    """A working folder with `tiny.arch` and `digits/`, and no way to the real data sets."""
    from torchvision import datasets

    monkeypatch.chdir(tmp_path)
    # The expected figures are float32's, so a machine with a GPU uses its CPU too.
    monkeypatch.setattr("torch.accelerator.is_available", lambda: False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("archdsl.training.datasets.SYSTEM_FOLDER", tmp_path / "system")
    # Drawing takes longer than training on these data.
    monkeypatch.setattr("archdsl.training.curves.draw", lambda *_: b"")
    nowhere = (tmp_path / "nowhere").as_uri()
    for kind in (datasets.MNIST, datasets.FashionMNIST):
        monkeypatch.setattr(kind, "mirrors", [f"{nowhere}/"])
    for kind in (datasets.CIFAR10, datasets.CIFAR100):
        monkeypatch.setattr(kind, "url", nowhere)
    (tmp_path / "tiny.arch").write_text(SPEC)
    write_idx(tmp_path / "digits")
    return tmp_path
