"""Ranks do not repeat each other's hashing, and share the tokenizing."""

import dataclasses
import hashlib
import os
import time
from collections import Counter
from pathlib import Path
from threading import get_ident

import numpy as np
import pytest

from tests.support import tiny
from tests.support.threads import on_threads
from trainers.config.errors import ConfigError
from trainers.config.schema import DataConfig
from trainers.data.cache import Cache
from trainers.data.corpus import documents
from trainers.data.corpus.windows import open_corpus
from trainers.data.sources import digests
from trainers.data.sources.source import open_source
from trainers.data.tokenized import shares, table
from trainers.data.tokenized.mixture import Mixture
from trainers.data.tokenized.shares import Ranks


@dataclasses.dataclass(frozen=True)
class NodeCache(Cache):
    folder: Path = Path()


class Numbers:
    """An encoder that counts its work, and refuses negative rows."""

    def __init__(self):
        self.fields, self.encoded = {}, 0

    def key(self):
        return "numbers"

    def render(self, row):
        if row.columns["n"] < 0:
            raise ConfigError(f"{row.columns['n']} is negative.")

    def encode(self, row, rendered=None):
        self.encoded += 1
        return {"ids": np.array([row.columns["n"]], np.int32)}

    def decode(self, record):
        return int(record["ids"][0])


@pytest.fixture
def load(tmp_path, monkeypatch):
    """A function that gives each rank's rows or error, and how many it has encoded. `nodes` names each one's cache."""
    monkeypatch.setattr(table, "CHUNK_ROWS", 4)

    def load(numbers, nodes):
        data = DataConfig("file", train=str(tiny.write_rows(tmp_path / "a.jsonl", [{"n": n} for n in numbers])))

        def on_rank(peers):
            encoder, cache = Numbers(), NodeCache(folder=tmp_path / nodes[peers.rank])
            try:
                rows = list(Mixture.load(data, "train", encoder, cache, None, Ranks(peers.coordinator, len(nodes))))
            except ConfigError as error:
                rows = str(error)
            return rows, encoder.encoded

        rows, encoded = zip(*on_threads(len(nodes), on_rank), strict=True)
        assert not list(tmp_path.glob("*/shares/*"))
        return list(rows), sorted(encoded)

    return load


def test_shares_that_a_kill_has_left_go_once_they_are_a_day_old(tmp_path):
    for name, hours in (("killed", 25), ("alive", 1)):
        share = tmp_path / f"{name}.partial/0.arrow"
        share.parent.mkdir()
        share.touch()
        os.utime(share, (time.time() - 3600 * hours,) * 2)
        os.utime(share.parent, (0, 0))
    shares._remove_abandoned(tmp_path)
    assert [path.name for path in tmp_path.glob("*.partial")] == ["alive.partial"]


def test_ranks_with_one_cache_each_tokenize_a_share(load):
    numbers = list(range(30))
    assert load(numbers, "aaa") == ([numbers] * 3, [8, 10, 12])
    assert load(numbers, "aaa") == ([numbers] * 3, [0, 0, 0])
    assert load(numbers, "abbc") == ([numbers] * 4, [0, 14, 16, 30])
    assert load([5], "aaa") == ([[5]] * 3, [0, 0, 1])


def test_ranks_share_a_corpus_and_write_the_tokens_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "BATCH_PASSAGES", 2)
    rows = [{"text": str(n) * n} for n in range(11)]
    data = DataConfig("file", train=str(tiny.write_rows(tmp_path / "a.jsonl", rows)))
    encoded, encode = [], documents._encode
    monkeypatch.setattr(documents, "_encode", lambda *arguments: encoded.append(get_ident()) or encode(*arguments))

    def tokens(folder, ranks=None):
        (source,), _ = open_corpus(data, tiny.tokenizer(), 1000, 8, NodeCache(folder=tmp_path / folder), None, ranks)
        return source.tokens.tolist(), list(source.corpus.document_starts(0, len(source.tokens)))

    shared = on_threads(3, lambda peers: tokens("shared", Ranks(peers.coordinator, 3)))
    assert sorted(Counter(encoded).values()) == [2, 2, 2]
    assert shared == [tokens("alone")] * 3


def test_all_ranks_name_the_first_row_that_is_refused(load):
    numbers = [-n if n in (9, 13, 17) else n for n in range(30)]
    assert load(numbers, "aaa")[0] == ["-9 is negative."] * 3


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """A function that gives the digest of a large file, the list of its readings, and the file."""
    path = tiny.write_rows(tmp_path / "a.jsonl", [{"text": "a" * digests.SMALL_BYTES}])
    readings, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: readings.append(1) or file_digest(*arguments))
    return lambda *_: open_source(DataConfig("file"), "train", str(path), Cache()).digest, readings, path


def test_a_file_is_hashed_by_one_rank_until_it_is_edited(hashed, monkeypatch):
    digest, readings, path = hashed
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    (first,) = set(on_threads(3, digest))
    assert digest() == first and len(readings) == 1
    before = path.stat()
    path.write_text(path.read_text().replace("a", "b", 1))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digest() != first


def test_a_digest_is_not_kept_of_a_file_just_written_and_needs_no_cache(hashed, monkeypatch):
    digest, readings, path = hashed
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 600)
    first = digest()
    assert digest() == first and len(readings) == 2
    monkeypatch.setattr(digests, "SETTLED_SECONDS", 0)
    monkeypatch.setenv("TRAINERS_CACHE", str(path / "no folder"))
    assert digest() == first
