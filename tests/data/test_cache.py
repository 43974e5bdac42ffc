"""Fetching and tokenizing once for each file system."""

import time
from concurrent.futures import ThreadPoolExecutor

import datasets
import pytest

from tests.support import runs, tiny
from trainers.commands import prepare
from trainers.config.errors import ConfigError
from trainers.data.cache import Cache
from trainers.data.demonstrations import Demonstrator
from trainers.models import files
from trainers.ranks.peers import Peers


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINERS_CACHE", str(tmp_path / "cache"))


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
    path, real, calls = tmp_path / "rows.jsonl", Demonstrator.encode, []
    monkeypatch.setattr(Demonstrator, "encode", lambda *arguments: calls.append(1) or real(*arguments))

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

    monkeypatch.setattr(files.huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(datasets, "load_dataset", lambda _, *rest, **options: load(str(repository), *rest, **options))
    words = [*(word for word in common if not word.startswith("data")), "data=gsm8k", "rollout.max_new_tokens=4"]
    words += ["algo=ppo", "model.path=a/policy", "algo.critic_path=a/scorer", "reward=model", "reward.path=a/scorer"]
    prepare.run(runs.job("prepare", *words).config, runs.CPU, Peers(), {})
    assert {(name, "model*.safetensors") for name in folders} <= fetched
    monkeypatch.setattr(files.huggingface_hub, "snapshot_download", None)
    monkeypatch.setattr(datasets, "load_dataset", None)
    assert runs.summary(runs.here(tmp_path / "run", *words, "train.steps=1"))["status"] == "finished"


def test_a_cache_that_cannot_be_written_is_named(sft, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ConfigError, match="Set TRAINERS_CACHE"):
        runs.here(tmp_path / "run", *sft)
