"""What `tokenize` writes, and what training then makes of it."""

import gzip
import itertools
import json
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from tests.support import runs, tiny
from trainers.commands import tokenize
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.corpus import documents, partial
from trainers.data.corpus.indexed import IndexedDataset
from trainers.data.corpus.windows import open_corpus
from trainers.data.readers import plain
from trainers.distributed.peers import Peers

TEXTS = [f"{number}+{number}? ab" for number in range(40)]
TRAINING = ["train.steps=1", "train.batch_size=2", "data.max_length=8", "logger=[]"]


@pytest.fixture
def make(model_folder, tmp_path, monkeypatch):
    """Tokenizes into `c`, and returns the keys to train with that are printed."""
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    shown = {}
    monkeypatch.setattr(tokenize, "show_plan", shown.update)

    def run(*words):
        job = runs.job("tokenize", f"model.tokenizer={model_folder}", "data.train=texts.jsonl", "output_dir=c", *words)
        tokenize.run(job.config, runs.CPU, Peers(), {})
        return shown["to train"].split()

    return run


def tokens_of(texts):
    tokenizer = tiny.tokenizer()
    return [index for text in texts for index in [*tokenizer.encode(text), tiny.EOS]]


def trained_and_held_out(*words):
    sides = open_corpus(runs.job(*words).config.data, tiny.tokenizer(), tiny.VOCABULARY, 8, Cache())
    return [[index for part in side for index in part.tokens.tolist()] for side in sides]


def with_swapped_ids(folder, one, other):
    path = tiny.save(folder) / "tokenizer.json"
    rules = json.loads(path.read_text())
    ids = rules["model"]["vocab"]
    ids[one], ids[other] = ids[other], ids[one]
    path.write_text(json.dumps(rules))
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_split_is_written_and_the_printed_keys_use_every_token(make, tmp_path):
    keys = make("data.split=90,10")
    assert trained_and_held_out(*keys) == [tokens_of(TEXTS[:36]), tokens_of(TEXTS[36:])]
    assert IndexedDataset.open(tmp_path / "c/eval").documents.tolist() == [0, 1, 2, 3, 4]
    assert trained_and_held_out(*keys, "data.eval=null") == [tokens_of(TEXTS[:36]), []]
    assert trained_and_held_out(*keys, "data.split=1,1") == [tokens_of(TEXTS[:18]), tokens_of(TEXTS[36:])]
    assert trained_and_held_out(*keys[:-1]) == [tokens_of(TEXTS[:34]), tokens_of(TEXTS[34:36])]
    with pytest.raises(ConfigError, match="left to hold out"):
        make("data.split=999,1", "output_dir=small")
    assert not list((tmp_path / "small").iterdir())


def test_the_held_out_file_of_a_folder_is_not_written_to_train_on(make, tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/a.md").write_text("abc")
    (tmp_path / "d/test.txt").write_text("123")
    assert trained_and_held_out(*make("data.train=d", "data.eval=d/test.txt")) == [
        tokens_of(["abc"]),
        tokens_of(["123"]),
    ]
    with pytest.raises(ConfigError, match="holds out all"):
        make("data.eval=texts.jsonl", "output_dir=other")


@pytest.mark.parametrize("name", ["tokenizer/notes.txt", "train.idx", "eval.bin", "train.vocab.json"])
def test_no_file_is_written_over(name, make, tmp_path, monkeypatch):
    path = tmp_path / "c" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    monkeypatch.setattr(documents.Documents, "batches", None)  # The refusal comes before the work.
    with pytest.raises(ConfigError, match=f"c/{name.partition('/')[0]} exists already"):
        make("data.split=9,1")
    assert contents(tmp_path / "c") == {path: b"mine"}


def test_the_tokenizer_may_be_in_the_folder_already(make, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "c/tokenizer")
    before = contents(folder)
    make(f"model.tokenizer={folder}")
    assert contents(folder) == before and IndexedDataset.open(tmp_path / "c/train").tokens.tolist() == tokens_of(TEXTS)


class Killed(BaseException):
    pass


@pytest.fixture
def encoded(monkeypatch):
    """The texts that reach the tokenizer, in batches of 16 that are each committed."""
    texts, encode = [], documents._encode
    monkeypatch.setattr(documents, "BATCH_PASSAGES", 16)
    monkeypatch.setattr(partial, "COMMIT_SECONDS", 0)

    def watched(tokenizer, batch):
        texts.extend(passage.text for passage in batch[0])
        return encode(tokenizer, batch)

    monkeypatch.setattr(documents, "_encode", watched)
    return texts


def killed_at(moment, run, *words):
    """Stop before that one of the calls which flush, move or delete a file. Return whether there are so many."""
    calls = itertools.count()

    def dying(function):
        def call(*arguments, **options):
            if next(calls) == moment:
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", dying(lambda file: None))
        for name in ("rename", "replace", "unlink"):
            patch.setattr(Path, name, dying(getattr(Path, name)))
        try:
            run(*words)
        except Killed:
            return True
    return False


def written(folder):
    return {path.relative_to(folder): content for path, content in contents(folder).items()}


@pytest.mark.parametrize("words", [[], ["data.split=9,1"]])
def test_stopped_at_any_moment_it_goes_on_to_the_same_bytes(words, make, encoded, tmp_path):
    (tmp_path / "texts.jsonl").chmod(0o600)
    make(*words, "output_dir=whole")
    for moment in itertools.count():
        encoded.clear()
        if not killed_at(moment, make, *words):
            break
        assert (tmp_path / "c" / tokenize.STAGING).stat().st_mode & 0o077 == 0
        make(*words)
        assert written(tmp_path / "c") == written(tmp_path / "whole")
        assert (tmp_path / "c/train.bin").stat().st_mode & 0o077 == 0
        assert len(encoded) <= len(TEXTS) + 16
        shutil.rmtree(tmp_path / "c")
    assert moment > 25


@pytest.mark.parametrize("change", ["text", "tokenizer", "damage"])
def test_a_change_since_the_stop_is_noticed(change, make, encoded, tmp_path, caplog):
    assert killed_at(12, make)
    words = []
    if change == "text":
        tiny.write_rows(tmp_path / "texts.jsonl", [{"text": text} for text in reversed(TEXTS)])
    elif change == "tokenizer":
        words = [f"model.tokenizer={with_swapped_ids(tmp_path / 'other', 'b', 'c')}"]
    else:
        os.truncate(tmp_path / "c" / tokenize.STAGING / "train.bin", 10)
    make(*words)
    assert "begins anew" in caplog.text
    make(*words, "output_dir=whole")
    assert written(tmp_path / "c") == written(tmp_path / "whole")


def test_after_a_bad_row_is_mended_the_files_before_it_are_not_tokenized_again(make, encoded, tmp_path):
    rows = [{"text": text} for text in TEXTS]
    tiny.write_rows(tmp_path / "u.jsonl", [*rows, {"text": 7}])
    with pytest.raises(ConfigError, match="line 41 has no text"):
        make("data.train=*.jsonl")
    tiny.write_rows(tmp_path / "u.jsonl", rows[::-1])
    encoded.clear()
    make("data.train=*.jsonl")
    assert IndexedDataset.open(tmp_path / "c/train").tokens.tolist() == tokens_of(TEXTS + TEXTS[::-1])
    assert encoded == TEXTS[32:] + TEXTS[::-1]


def test_workers_write_the_same_bytes(make, encoded, tmp_path):
    make("data.workers=2")
    assert not encoded  # They are other processes.
    assert IndexedDataset.open(tmp_path / "c/train").tokens.tolist() == tokens_of(TEXTS)


def test_a_new_model_takes_the_tokenizer_of_its_corpus(make, tmp_path):
    final = runs.here(tmp_path / "run", *make(), *TRAINING) / "final"
    assert AutoTokenizer.from_pretrained(final).get_vocab() == tiny.tokenizer().get_vocab()
    assert AutoConfig.from_pretrained(final).vocab_size == tiny.VOCABULARY


@pytest.mark.parametrize("lost", ["tokenizer", "train.vocab.json"], ids=["moved alone", "as 0.1.0 wrote it"])
def test_a_corpus_is_refused_where_an_id_that_it_uses_means_another_token(lost, make, model_folder, tmp_path):
    words = [*make(), *TRAINING]
    (tmp_path / "c" / lost).rename(tmp_path / "lost")
    other, alike = with_swapped_ids(tmp_path / "other", "b", "c"), with_swapped_ids(tmp_path / "alike", "d", "e")
    for keys in (
        f"model.path={other}",
        f"model.tokenizer={other}",
        f"model.path={other} model.tokenizer={model_folder}",
    ):
        with pytest.raises(ConfigError, match="another tokenizer: its id 20 is 'b', which to the model is 'c'"):
            runs.here(tmp_path / "refused", *words, *keys.split())
    assert runs.summary(runs.here(tmp_path / "run", *words, f"model.path={alike}"))["status"] == "finished"


def test_a_corpus_of_megatrons_own_is_not_judged_by_a_tokenizer_beside_it(make, tmp_path):
    make(f"model.tokenizer={with_swapped_ids(tmp_path / 'other', 'b', 'c')}")
    for suffix in ("bin", "idx"):
        (tmp_path / f"c/train.{suffix}").rename(tmp_path / f"c/wiki_text_document.{suffix}")
    assert all(trained_and_held_out("algo=pretrain", "data=megatron", "data.train=c/wiki_text_document"))


@pytest.mark.parametrize("gap", [" ", ",", "\n "], ids=["one line", "no spaces", "all indented"])
def test_a_long_text_reaches_the_tokenizer_in_pieces_and_keeps_its_tokens(gap, tmp_path, monkeypatch):
    for name, value in {"MIN_PASSAGE": 50, "MAX_PASSAGE": 200, "LONG_TEXT": 1000}.items():
        monkeypatch.setattr(plain, name, value)
    monkeypatch.setattr(documents, "BATCH_CHARACTERS", 1000)
    rng, core, sizes = random.Random(0), ByteLevelBPETokenizer(), []
    text = gap.join(rng.choices(["the", "trainer", "reads", "caf\xe9s", "1234"], k=2000))
    core.train_from_iterator([text], show_progress=False, special_tokens=["<eos>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<eos>")

    def watched(texts, **options):
        sizes.append(sum(map(len, texts)))
        return tokenizer(texts, **options)

    watched.eos_token_id = tokenizer.eos_token_id
    (tmp_path / "a.txt").write_text(text)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text.encode()))
    tiny.write_rows(tmp_path / "c.jsonl", [{"text": text}])
    batches = documents.Documents(DataConfig("file"), "train", str(tmp_path), Cache()).batches(watched)
    assert np.concatenate([batch.ids for batch in batches]).tolist() == [*tokenizer.encode(text), 0] * 3
    assert max(sizes) <= 2000
    (tmp_path / "a.txt").write_text("a" + "\n" * 1002)
    with pytest.raises(ConfigError, match="over 1,000 blanks in a row"):
        list(plain.read_plain(tmp_path / "a.txt"))
