"""Held-out rows are never trained on, and no other row is lost for that."""

import functools
import random
import re
import shutil

import datasets
import numpy as np
import pytest

from tests.support import runs, tiny
from trainers.commands import evaluate
from trainers.config.errors import ConfigError
from trainers.config.schema import AlgoConfig, Config, DataConfig
from trainers.data.cache import Cache
from trainers.data.chat.formatter import ChatFormatter
from trainers.data.chat.turns import TurnFinder
from trainers.data.corpus.indexed import write_indexed
from trainers.data.corpus.windows import open_corpus
from trainers.data.sources.held_out import check_held_out
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.prompts import PromptEncoder
from trainers.data.tokenized.sft import SftEncoder
from trainers.distributed.peers import Peers

# Each row is known by its number.
A, B, TEST, OTHER = (list(range(start, start + 10)) for start in (100, 200, 300, 400))
# By kind of data: names that a user may give, and the rows that each has.
NAMES = {
    "file": {
        **{"d": A + B + TEST, "linked": A + B + TEST, "d/**/*.jsonl": A + B + TEST, "d/*.jsonl": A + TEST},
        **{"d/a.jsonl": A, "d/inner": B, "d/test.jsonl": TEST, "./d/inner/../test.jsonl": TEST, "d/t*": TEST},
        **{"e": TEST * 3 + OTHER, "e/soft.jsonl": TEST, "e/hard.jsonl": TEST, "e/copy.jsonl": TEST, "e/o*": OTHER},
    },
    "hub": {
        **{"train": A + B, "test": TEST, "train+test": A + B + TEST, "all": A + B + TEST},
        **{"train[:50%]": A, "train[10:]": B, "train[-11:]": A[-1:] + B},
    },
    "megatron": {"m/a": A, "m/a.bin": A, "m/soft": A, "m/copy.idx": A, "m/b": B, "m/test": TEST},
}


def rows(numbers):
    return [{"question": f"{number}?", "answer": "a"} for number in numbers]


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("d/inner", "e", "m"):
        (tmp_path / folder).mkdir(parents=True)
    for name, numbers in {"d/a": A, "d/inner/b": B, "d/test": TEST, "e/copy": TEST, "e/other": OTHER}.items():
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows(numbers))
    (tmp_path / "linked").symlink_to("d")
    (tmp_path / "e/soft.jsonl").symlink_to("../d/test.jsonl")
    (tmp_path / "e/hard.jsonl").hardlink_to("d/test.jsonl")
    tiny.write_repository(tmp_path / "org/name", {"train": rows(A + B), "test": rows(TEST)})
    monkeypatch.setattr(datasets, "load_dataset", functools.cache(datasets.load_dataset))  # for speed
    encode = tiny.tokenizer().encode
    for name, numbers in {"a": A, "copy": A, "b": B, "test": TEST}.items():
        sequences = [(np.array(encode(f"{number}?")), True) for number in numbers]
        write_indexed(tmp_path / "m" / name, sequences, tiny.VOCABULARY)
    for suffix in ("bin", "idx"):
        (tmp_path / f"m/soft.{suffix}").symlink_to(f"a.{suffix}")
    return tmp_path


def opened(kind, data, tokenizer):
    """The numbers of the rows that a run would train on, and of those that it would evaluate."""
    config = Config(algo=AlgoConfig(kind=kind), data=data)
    check_held_out(config, Cache())
    if kind == "pretrain":
        sides = [[part.tokens for part in side] for side in open_corpus(data, tokenizer, tiny.VOCABULARY, 8, Cache())]
    else:
        chat = ChatFormatter(data, tokenizer)
        encoding = SftEncoder(data, TurnFinder(chat, [tiny.EOS]), None) if kind == "sft" else PromptEncoder(None, chat)
        sides = [[row.ids for row in Mixture.load(data, key, encoding, Cache(), None)] for key in ("train", "eval")]
    return [{int(number) for number in re.findall(r"\d+", tokenizer.decode(np.concatenate(side)))} for side in sides]


@pytest.mark.parametrize("source", ["file", "hub", "hub id", "megatron"])
def test_no_row_is_both_trained_on_and_held_out(source, world):
    rng, tokenizer, outcomes = random.Random(source), tiny.tokenizer(), set()
    names = NAMES[source.removesuffix(" id")]
    if source == "hub id":
        source, names = "file", {f"org/name:{split}": numbers for split, numbers in names.items()}
    for _ in range(150 if "d" in names else 40):
        kind = "pretrain" if source == "megatron" else rng.choice(["sft", "group", "pretrain"])
        trained, evaluated = (rng.sample(sorted(names), rng.choice([1, 1, 2])) for _ in range(2))
        blend = [item for name in trained for item in (rng.randint(1, 3), name)] if rng.random() < 0.5 else trained
        is_split = rng.random() < 0.3
        data = DataConfig(source, "org/name", "main", blend, evaluated, workers=0)
        if is_split:
            data.eval, data.split, evaluated = "split", [7, 3], []
        if data.evaluates_on_train:
            continue
        named = [number for name in trained for number in names[name]]
        held = {number for name in evaluated for number in names[name]}
        try:
            train, held_out = opened(kind, data, tokenizer)
        except ConfigError as error:
            assert "hold" in str(error), data
            if is_split:
                assert len(set(named)) < len(named), data
            elif "d" in names:  # Files are left out, as long as each source keeps some.
                assert any(set(names[name]) <= held for name in trained), data
            else:
                assert held & set(named), data
            outcomes.add("refused")
            continue
        assert train and held_out and not train & held_out, data
        assert train == set(named) - held_out and held_out == (set(named) - train if is_split else held), data
        outcomes.add("split" if is_split else "left out" if held & set(named) else "apart")
    assert outcomes == {"refused", "split", "apart", *(["left out"] if "d" in names else [])}


def test_a_run_trains_on_the_rest_of_a_folder_and_cannot_be_resumed_on_other_rows(sft, world):
    words = [*sft, "train.steps=1", "data.train=d"]
    run = runs.here(world / "run", *words, "data.eval=d/test.jsonl")
    assert runs.metrics(run)[-1]["epoch"] == 3 / 20
    with pytest.raises(ConfigError, match="holds a different run"):
        runs.here(run, *words, "train.steps=2", "data.eval=d/a.jsonl")


def test_a_copy_of_the_training_file_is_refused_but_by_evaluate(sft, rows_file, tmp_path):
    words = [*sft, f"data.eval={shutil.copy(rows_file, tmp_path)}"]
    with pytest.raises(ConfigError, match=r"holds out all of data\.train=.* data\.eval=null"):
        runs.here(tmp_path / "run", *words)
    job = runs.prepare(tmp_path / "scores", ["evaluate", *words, "data.train=''"])
    job.folder.mkdir(exist_ok=True)
    evaluate.run(job.config, runs.CPU, Peers(), {})
    assert runs.metrics(job.folder)[0]["eval/loss"] > 0


def test_one_source_for_both_trains_on_all_and_calls_nothing_held_out(sft, world, capsys):
    run = runs.here(world / "run", *sft, "train.steps=1", "data.train=d", "data.eval=d", "logger=[]")
    assert runs.metrics(run)[-1]["epoch"] == 3 / 30
    printed = capsys.readouterr().out
    assert "none held out" in printed and "Training-set loss" in printed and "Held-out" not in printed
