"""Corpora for pretraining, and the keys of a run on them."""

import numpy as np

from tests.support import tiny
from trainers.data.corpus.indexed import write_indexed


def random_documents(seed, count=24, with_eos=True):
    """Of 1 to 14 tokens, so that some fill several windows and some have nothing to predict."""
    generator = np.random.default_rng(seed)
    documents = [generator.integers(5, tiny.VOCABULARY, generator.integers(1, 15)).tolist() for _ in range(count)]
    return [[*ids, tiny.EOS] for ids in documents] if with_eos else documents


def write(prefix, documents):
    """Each document is cut into sequences of three tokens, as Megatron's --split-sentences would."""
    sequences = [(np.array(ids[at : at + 3]), at + 3 >= len(ids)) for ids in documents for at in range(0, len(ids), 3)]
    write_indexed(prefix, sequences, tiny.VOCABULARY)
    return prefix


def keys(common, train):
    own = [word for word in common if not word.startswith(("data", "train.steps"))]
    return [*own, "algo=pretrain", "data=megatron", f"data.train={train}", "data.max_length=8"]
