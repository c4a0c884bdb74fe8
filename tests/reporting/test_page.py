from dataclasses import replace
from html.parser import HTMLParser

import pytest

from jaxseg.commands import report
from jaxseg.errors import UserError
from jaxseg.reporting import charts
from jaxseg.reporting.comparison import compare
from jaxseg.reporting.page import write_report
from jaxseg.reporting.runs import load_run

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.words = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.words)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.words += data.split()


def test_one_run_gives_a_self_contained_page_and_figure_files(make_run, tmp_path):
    run = make_run(error_epochs=[1, 2, 3], schedule=True, published=[0.86286, 0.74418, 0.67466])
    assert report.main([str(run), "--out", str(tmp_path / "report.html"), "--figures", str(tmp_path / "figures")]) == 0
    page = Page(tmp_path / "report.html")
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert "WT 3 0.700 0.400 to 0.900 0.800 0.863" in page.text
    assert "on other data" in page.text
    names = "dice", "curves", "throughput", "worst", "examples", "confusion", "centres", "voxels", "errors"
    assert page.tags.count("img") == len(names)
    for name in names:
        assert (tmp_path / "figures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (tmp_path / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_a_comparison_shows_differences_and_names_other_settings(make_run, stroke, tmp_path):
    runs = [
        make_run("0", name="first", task=stroke, dice={"a": 0.5, "b": 0.7}),
        make_run("1", name="second", task=stroke, dice={"a": 0.6, "b": 0.8}, sampler={"patch": 32}),
        make_run("2", name="second", task=stroke, dice={}, sampler={"patch": 48}),
        make_run("3", name="unscored", task=stroke, dice={}),
    ]
    write_report([*runs, runs[0]], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "second (sampler.patch=32) infarct 2 0.700 0.600 to 0.800 0.700" in text
    assert "second (sampler.patch=32) infarct 2 +0.100 +0.100 to +0.100" in text
    assert "first 1 0:01:30 4.00 2 × cpu" in text
    assert "second (sampler.patch=48) infarct 0" in text


def test_one_epoch_with_nothing_held_out(make_run, stroke, tmp_path):
    write_report([make_run(task=stroke, dice={}, epochs=1)], tmp_path / "report.html")
    assert "No cases were held out" in Page(tmp_path / "report.html").text


def test_names_stay_text(make_run, stroke, tmp_path):
    name = r"../<script>$\nosuchcommand$"
    task = replace(stroke, coding=replace(stroke.coding, classes=("_none", name), regions=((name, (1,)),)))
    runs = [make_run("0", name=name, task=task, dice={name: 0.5}, note=name), make_run("1", task=task, dice={})]
    write_report(runs, tmp_path / "out" / "report.html", tmp_path / "out" / "figures")
    page = Page(tmp_path / "out" / "report.html")
    assert "script" not in page.tags
    assert name in page.text
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"report.html", "figures"}


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("config.json", lambda content: b"[]", "config.json is damaged"),
        ("config.json", lambda content: content.replace(b'"format": 1', b'"format": 9'), "has format 9"),
        ("validation.json", lambda content: b"", "validation.json is damaged"),
    ],
)
def test_damaged_runs_are_refused(make_run, stroke, tmp_path, file, damage, message):
    run = make_run(task=stroke)
    (run / file).write_bytes(damage((run / file).read_bytes()))
    with pytest.raises(UserError, match=message):
        write_report([run], tmp_path / "report.html")
    assert not (tmp_path / "report.html").exists()


def test_a_run_in_progress_is_reported_without_scores_and_left_as_it_is(make_run, stroke, tmp_path, capsys):
    running, waiting = (make_run(name, task=stroke) for name in ("running", "waiting"))
    (running / "metrics.jsonl").write_bytes((running / "metrics.jsonl").read_bytes()[:-20])
    (waiting / "metrics.jsonl").unlink()
    before = {path: path.stat().st_mtime_ns for path in running.rglob("*")}
    report.main([str(running), str(waiting), "--out", str(tmp_path / "report.html")])
    text = Page(tmp_path / "report.html").text
    assert "has logged 180 steps" in text and "has logged 0 steps" in text and "Scores on held-out" not in text
    assert "has not finished" in capsys.readouterr().out
    assert {path: path.stat().st_mtime_ns for path in running.rglob("*")} == before


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        write_report([tmp_path], tmp_path / "report.html")


def test_the_page_cannot_replace_a_file_of_the_run(make_run):
    run = make_run()
    with pytest.raises(UserError, match=r"must end in \.html"):
        write_report([run], run / "config.json")


def test_a_hundred_classes_fill_the_tables_and_not_the_figures(make_run, stroke, tmp_path):
    names = tuple(f"part{index}" for index in range(100))
    coding = replace(
        stroke.coding,
        classes=names,
        values=tuple(range(100)),
        regions=tuple((name, (k,)) for k, name in enumerate(names) if k),
    )
    write_report([run := make_run(task=replace(stroke, coding=coding))], tmp_path / "report.html")
    assert "part99 3 0.700" in Page(tmp_path / "report.html").text
    assert len(charts.dice_boxes(compare([load_run(run)])).axes) == 12
