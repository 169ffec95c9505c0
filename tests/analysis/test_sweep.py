import itertools

import pytest

import archdsl


def test_every_point_has_its_counts_or_its_reason():
    net = archdsl.load("pyramidnet_a48")
    rows = net.sweep(alpha=[48, 84.5], depth=[20, 21]).data["rows"]
    assert [tuple(row["arguments"].values()) for row in rows] == [
        *itertools.product([48, 84.5], [20, 21])
    ]
    for row in rows[::2]:
        point = net.set(**row["arguments"])
        assert (row["params"], row["macs"], row["error"]) == (point.params, point.macs, None)
    for row in rows[1::2]:
        assert row["params"] is None and row["error"].startswith("depth must be 6n + 2")


def test_values_of_any_kind_and_earlier_settings():
    report = archdsl.load("resnet18", classes=10).sweep(shortcut=["A", "B"], input=[(1, 32, 32)])
    assert [row["outputs"] for row in report.rows] == [[[10]]] * 2
    assert report.rows[0]["params"] < report.rows[1]["params"]
    assert "(classes = 10)" in report.title


def test_an_argument_named_like_a_figure_keeps_its_own_column():
    (row,) = archdsl.load("wrn16_8").sweep(depth=[16]).rows
    assert (row["arguments.depth"], row["depth"]) == (16, 14)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({}, "needs an argument"),
        ({"classes": 10}, "needs a list"),
        ({"classes": []}, "no values"),
        ({"clases": [1]}, "did you mean `classes`"),
        ({"classes": itertools.count()}, "limit of 10,000 points"),
        ({"classes": range(101), "input": range(100)}, "limit of 10,000 points"),
    ],
)
def test_a_wrong_grid_is_refused(axes, message):
    with pytest.raises(archdsl.ArchError, match=message):
        archdsl.load("lenet5").sweep(**axes)


def test_progress_shows_on_a_terminal_only(monkeypatch, capsys):
    monkeypatch.setattr("archdsl.analysis.sweep._QUIET_SECONDS", -1)
    net = archdsl.load("lenet5")
    assert len(net.sweep(classes=[1, 2, 3]).rows) == 3
    assert capsys.readouterr().err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert [row["classes"] for row in net.sweep(classes=[1, 2, 3]).rows] == [1, 2, 3]
    assert "1/3" in capsys.readouterr().err
