"""Fetching and tokenizing once for each file system."""

import os
import shutil
import stat
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import huggingface_hub
import pytest

from tests.support import runs, tiny
from trainers.commands import prepare, tokenize
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.config.secrets.permissions import restrict
from trainers.data.cache import Cache
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.corpus.windows import open_corpus
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.prompts import PromptEncoder
from trainers.data.tokenized.sft import SftEncoder
from trainers.distributed.peers import Peers


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINERS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def public(monkeypatch):
    """A folder that all can enter, as pytest's own are not, with two files of rows in `d` and the cache."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "d").mkdir()
        for letter in "ab":
            tiny.write_rows(folder / "d" / f"{letter}.jsonl", [{"text": letter}])
        monkeypatch.setenv("TRAINERS_CACHE", str(folder / "cache"))
        yield folder
    os.umask(umask)


def modes(paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize(
    ("name", "mode", "expected"),
    [
        ("d/b.jsonl", 0o666, 0o644),
        ("d/b.jsonl", 0o600, 0o600),
        ("d/b.jsonl", 0o640, 0o640),
        ("d/b.jsonl", 0o604, 0o600),
        ("d", 0o700, 0o600),
        ("d", 0o750, 0o640),
    ],
)
def test_tokens_are_no_more_readable_than_any_of_their_sources(name, mode, expected, public, model_folder):
    (public / name).chmod(mode)
    (public / "links").mkdir()
    for path in (public / "d").iterdir():
        (public / "links" / path.name).symlink_to(path)
    data, tokenizer = DataConfig("file", train=str(public / "links")), tiny.tokenizer()
    Mixture.load(data, "train", PromptEncoder("text", ChatFormatter(data, tokenizer)), Cache(), None)
    open_corpus(data, tokenizer, tiny.VOCABULARY, 8, Cache())
    words = ["tokenize", f"model.tokenizer={model_folder}", f"data.train={data.train}", f"output_dir={public}/out"]
    tokenize.run(runs.job(*words).config, runs.CPU, Peers(), {})
    for pattern in ("cache/tokens/*/*", "cache/corpora/*/*", "out/train.???"):
        assert modes(public.glob(pattern)) == {expected}, pattern


def test_an_entry_is_private_while_it_is_written_and_follows_its_source(public, monkeypatch):
    source, seen = public / "d/a.jsonl", []

    def write(path):
        seen.append(modes([path.parent]))
        path.write_text("rows")

    entry = Cache().derived_from([source]).file("kind", 1, write)
    assert seen == [{0o700}] and modes([entry]) == {0o644}
    source.chmod(0o640)
    restrict(entry, [source])
    assert modes([entry]) == {0o640}
    if os.geteuid() == 0:
        os.chown(source, -1, 4321)  # a group that the entry is not in
    else:
        source.chmod(0o600)
    assert Cache().derived_from([source]).file("kind", 1, write) == entry and modes([entry]) == {0o600}
    monkeypatch.setattr(os, "access", lambda *_: False)  # as for a colleague, who then makes one of their own
    assert Cache().derived_from([source]).file("kind", 1, write) != entry


def test_a_private_repository_stays_private(public):
    tiny.write_repository(public / "repository", {"train": [{"text": "a"}]}).chmod(0o700)
    data = DataConfig("hub", str(public / "repository"), "main", "train")
    Mixture.load(data, "train", PromptEncoder("text", ChatFormatter(data, tiny.tokenizer())), Cache(), None)
    for kind, mode in {"hub": 0o600, "datasets": 0o700, "tokens": 0o700}.items():
        assert modes(path for path in (public / "cache" / kind).iterdir() if path.suffix != ".lock") == {mode}
    assert list(public.glob("cache/datasets/**/*.arrow"))


@pytest.mark.parametrize("algo", ["sft", "pretrain"])
def test_a_resume_notices_an_edit_on_the_hub_and_nothing_else(algo, common, rows_file, tmp_path, monkeypatch):
    load, rows, newest = datasets.load_dataset, runs.lines(rows_file), []

    def commit(rows):
        folder = tiny.write_repository(tmp_path / f"commit{len(newest)}", {"train": rows})
        newest.append(load(str(folder), "main", split="train", cache_dir=tmp_path / "datasets"))

    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: newest[-1])
    words = [*common, f"algo={algo}", "data.train=org/name", "data.max_length=30"]
    commit(rows)
    run = runs.here(tmp_path / "run", *words, "train.steps=1")
    commit(rows)  # as when only its card is edited
    shutil.rmtree(tmp_path / "cache")
    assert runs.summary(runs.here(run, *words, "train.steps=2"))["steps"] == 2
    commit([rows[0] | {"answer": "7"}, *rows[1:]])
    with pytest.raises(ConfigError, match="holds a different run"):
        runs.here(run, *words, "train.steps=3")


def test_one_rank_writes_while_the_others_wait():
    writes = []

    def write(path):
        writes.append(path.write_text("half"))
        time.sleep(0.2)
        path.write_text("whole")

    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(lambda _: Cache().file("kind", 1, write).read_text(), range(3))) == ["whole"] * 3
    assert len(writes) == 1


def test_rows_are_tokenized_again_only_when_their_tokens_could_differ(sft, rows_file, tmp_path, monkeypatch):
    path, real, calls = tmp_path / "rows.jsonl", SftEncoder.encode, []
    monkeypatch.setattr(SftEncoder, "encode", lambda *arguments: calls.append(1) or real(*arguments))

    def encoded(*words):
        calls.clear()
        prepare.run(runs.job(*sft, f"data.train={path}", *words).config, runs.CPU, Peers(), {})
        return len(calls)

    path.write_text(rows_file.read_text())
    assert [encoded(), encoded("seed=1", "optim.lr=1")] == [10, 0]
    other = tiny.tokenizer()
    other.add_tokens(["zz"])
    other.save_pretrained(tmp_path / "other")
    for change in (
        "data.max_length=30",
        "data.chat_template=none",
        "data.answer_key=n",
        f"model.tokenizer={tmp_path}/other",
    ):
        assert encoded(change) == 10, change
    path.write_text(rows_file.read_text().replace("9", "8"))
    assert encoded() == 10


def test_after_prepare_a_run_does_not_ask_the_hub(common, model_folder, reward_model, rows_file, tmp_path, monkeypatch):
    repository = tiny.write_repository(tmp_path / "gsm8k", dict.fromkeys(["train", "test"], runs.lines(rows_file)))
    folders, load, fetched = {"a/policy": model_folder, "a/scorer": reward_model}, datasets.load_dataset, set()

    def download(name, allow_patterns, **_):
        fetched.add((name, allow_patterns[0]))
        return folders[name]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *rest, **options: load(str(repository), *rest, **options))
    words = [*(word for word in common if not word.startswith("data")), "data=gsm8k", "rollout.max_new_tokens=4"]
    words += ["algo=ppo", "model.path=a/policy", "algo.critic_path=a/scorer", "reward=model", "reward.path=a/scorer"]
    prepare.run(runs.job("prepare", *words).config, runs.CPU, Peers(), {})
    assert {(name, "model*.safetensors") for name in folders} <= fetched
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert runs.summary(runs.here(tmp_path / "run", *words, "train.steps=1"))["status"] == "finished"


def test_a_cache_that_cannot_be_written_is_named(sft, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ConfigError, match="Set TRAINERS_CACHE"):
        runs.here(tmp_path / "run", *sft)
