"""The live report, and the page that compares runs. They are read as a browser's parser reads them."""

import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import pytest

from launchers.node import status
from tests.compatibility import stored
from tests.support import runs, tiny
from trainers.config.errors import ConfigError
from trainers.reporting import report
from trainers.reporting.comparison import write_report

MARKUP = "</td><script>alert(1)</script><img src=x>"
SECRET = "sk-4f9aB27cD81eF63gH50iJ94k"
WATCHER = """
from pathlib import Path

class Watcher:
    def on_step(self, run, metrics):
        folder = Path(run.config.output_dir)
        (folder / f"before-{run.step}.html").write_bytes((folder / "report.html").read_bytes())
"""


class Page(HTMLParser):
    """A page's tags, and its headings with the text and the rows of cells under each."""

    def __init__(self, path):
        super().__init__()
        self.source = path.read_text()
        self.tags = set()
        self.sections = {"": []}
        self._rows = self.sections[""]
        self._is_heading = False
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._is_heading = tag in ("h2", "h3")
        if tag in ("tr", "p", "figure"):
            self._rows.append([] if tag == "tr" else [""])
        elif tag in ("td", "th"):
            self._rows[-1].append("")

    def handle_data(self, text):
        if self._is_heading:
            self._rows = self.sections.setdefault(text, [])
            self._is_heading = False
        elif self._rows and self._rows[-1]:
            self._rows[-1][-1] = (self._rows[-1][-1] + text).strip()


@pytest.fixture(scope="module")
def pair(small, tmp_path_factory):
    """A run that was watched and then resumed, and another with a higher rate."""
    root = tmp_path_factory.mktemp("pages")
    (root / "my.py").write_text(WATCHER)
    rows = [{"question": f"{n}{MARKUP}", "n": n} for n in range(16)]
    held_out = tiny.write_rows(root / "held_out.jsonl", rows)
    words = [*small, "algo=grpo", f"data.eval={held_out}", runs.reward("many_digits"), "eval.temperature=1"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "MIN_PAUSE_SECONDS", 0)
        patch.setattr(report, "PAUSE_PER_SECOND_DRAWN", 0)
        runs.here(root / "a", *words, "train.steps=2", f"callbacks=[{root}/my.py:Watcher]")
        shutil.copy(root / "a/report.html", root / "finished.html")
    runs.here(root / "a", *words, "train.steps=4", "optim.lr=0.02", "hw.env.PLAIN=only-at-home")
    runs.here(root / "b", *words, "optim.lr=0.1", f"wandb.name={MARKUP}", f"hw.env.API_KEY={SECRET}")
    return root / "a", root / "b"


def turned(before, after):
    old, new = ([record["reward"] for record in runs.lines(path)] for path in (before, after))
    pairs = list(enumerate(zip(old, new, strict=True)))
    return {
        title: [f"row {n + 1}{n}{MARKUP}" for n, pair in pairs if pair == move]
        for title, move in (("Turned right", (0, 1)), ("Turned wrong", (1, 0)))
    }


def shown_turns(page):
    return {title: [row[0] for row in page.sections.get(title, [])[1:]] for title in ("Turned right", "Turned wrong")}


def test_the_report_follows_the_run_and_marks_its_resume(pair):
    run, _ = pair
    during = Page(run / "before-2.html")
    assert ["steps", "1"] in during.sections[""] and "running, as of" in during.source and "refresh" in during.source
    assert (run / "earlier/report/report.html").read_bytes() == (run.parent / "finished.html").read_bytes()

    page = Page(run / "report.html")
    ((step, changed),) = page.sections["Resumes"][1:]
    assert step == "2" and {"optim.lr: 0.01 \N{RIGHTWARDS ARROW} 0.02", "hw.env.PLAIN"} <= set(changed.splitlines())
    assert '<path class="resume" d="M202.0 ' in page.source  # That is halfway along the axis.
    assert "only-at-home" not in page.source + (run / "resumes.json").read_text() and "refresh" not in page.source
    assert {"Responses at step 1", "Responses at step 4"} <= page.sections.keys()
    assert shown_turns(page) == turned(run / "eval/step-0.jsonl", run / "eval/step-4.jsonl")


def test_a_killed_runs_report_keeps_its_responses_and_no_longer_says_running(pair, tmp_path):
    run = Path(shutil.copytree(pair[1], tmp_path / "run"))
    (run / "summary.json").write_text(json.dumps(runs.summary(run) | {"status": "running"}))
    report.write_run(run)
    status.close(run, "failed")
    page = Page(run / "report.html")
    assert ["status", "failed"] in page.sections[""] and "Responses at step 3" in page.sections


def test_drawing_pauses_for_longer_the_more_it_costs(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=1.0, drawing=0.0)

    def draw(folder, rows):
        clock.now += len(rows) / 1000
        clock.drawing += len(rows) / 1000
        clock.drawn = len(rows)

    monkeypatch.setattr(report, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(report, "write_run", draw)
    history = []
    sink = report.Report(tmp_path, history, None)
    for step in range(10_000):
        clock.now += 1
        history.append({})
        sink.step(step, {}, None)
    assert clock.drawing < 0.005 * clock.now and 6000 < clock.drawn < 10_000
    clock.now += 5000
    sink.progress("sampling", 0, 1)
    assert clock.drawn == 10_000


def test_runs_are_set_side_by_side(pair, tmp_path):
    a, b = pair
    page = Page(write_report(pair, tmp_path / "new" / "both.html"))
    assert page.sections["Keys that differ"][1:] == [["optim.lr", "0.02", "0.1"], ["train.steps", "4", "3"]]
    assert ["wandb.name", "null", MARKUP] in page.sections["Keys that differ, and change no result"]
    last = [runs.metrics(run)[-1] for run in pair]
    scores = [f"{row['eval/accuracy']:.4g} \N{PLUS-MINUS SIGN} {row['eval/accuracy_stderr']:.2g}" for row in last]
    assert page.sections["Held-out scores"][1:] == [["accuracy", *scores]]
    wanted = turned(a / "eval/step-4.jsonl", b / "eval/step-3.jsonl")
    assert shown_turns(page) == wanted and any(wanted.values())
    assert not page.tags & {"script", "img", "link", "a"}
    assert SECRET not in page.source and "only-at-home" not in page.source


def test_rows_are_matched_by_content_and_quoted_without_secrets(pair, tmp_path):
    copies = [Path(shutil.copytree(pair[1], tmp_path / name / "run")) for name in "xy"]
    first, *rest = runs.lines(copies[1] / "eval/step-3.jsonl")
    first |= {"correct": not first["correct"], "response": f"the key is {SECRET}"}
    tiny.write_rows(copies[1] / "eval/step-3.jsonl", [*rest[1:], first])
    (copies[1] / "eval").chmod(0o700)
    path = write_report(copies, tmp_path / "both.html")
    page = Page(path)
    ((summary,),) = page.sections["Held-out rows: x/run, step 3 \N{RIGHTWARDS ARROW} y/run, step 3"]
    moves = "1 turned right and 0 turned wrong" if first["correct"] else "0 turned right and 1 turned wrong"
    assert summary == f"Of 15 rows, {moves}. Another 1 are in only one of the two."
    assert "the key is" in page.source and SECRET not in page.source and not path.stat().st_mode & 0o077


@pytest.mark.parametrize("release", stored.RELEASES)
def test_a_releases_folders_are_drawn_without_torch(release, pair, tmp_path):
    stored.unpack(release, tmp_path)
    folders = [pair[0], *sorted(path.parent for path in tmp_path.glob("*/config.yaml"))]
    code = (
        "import sys; from pathlib import Path; from trainers.reporting.comparison import write_report;"
        "write_report(list(map(Path, sys.argv[2:])), Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "all.html", *folders], cwd=runs.ROOT, check=True)
    rows = Page(tmp_path / "all.html").sections[""][1:]
    assert [(row[1], row[4]) for row in rows] == [(folder.name, runs.summary(folder)["status"]) for folder in folders]
    assert "<polyline" in write_report([tmp_path / "dapo"], tmp_path / "one.html").read_text()


def test_only_its_own_page_is_replaced(pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert write_report(pair, None) == write_report(pair[:1], None) == Path("comparison.html")
    Path("mine.html").write_text("<p>Mine")
    for folders, to, message in [
        (pair, "mine.html", "`report` did not write it"),
        (pair, pair[0] / "report.html", "`report` did not write it"),
        (pair, tmp_path, "is a folder"),
        (pair, "mine.html/inner.html", "Cannot write"),
        ([pair[0], pair[0]], "new.html", "named twice"),
        ([pair[0].parent], "new.html", "has runs within it"),
        ([tmp_path], "new.html", "not a run's folder"),
        ([], "new.html", "needs the folder of a run"),
    ]:
        with pytest.raises(ConfigError, match=message):
            write_report(folders, Path(to))
    assert Path("mine.html").read_text() == "<p>Mine" and len(list(tmp_path.iterdir())) == 2
