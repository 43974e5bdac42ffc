import math
import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import runs, tiny
from trainers.commands import tokenize
from trainers.config.errors import ConfigError
from trainers.data.corpus.indexed import IndexedDataset
from trainers.distributed.peers import Peers
from trainers.models.hf.tokenizer import sentencepiece_tokenizer

# A folder with a real data set that Megatron's own tools made, in megatron/ag_news_prompt_inputs_document.
REAL_DATA = Path(os.environ.get("REAL_DATA", "/absent"))


def write_as_megatron_does(prefix, sequences, code=4, kind="i"):
    lengths = [len(sequence) for sequence in sequences]
    offsets = [struct.calcsize(kind) * sum(lengths[:index]) for index in range(len(lengths))]
    count = len(lengths)
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, count, count + 1)
    index += struct.pack(f"<{count}i{count}q{count + 1}q", *lengths, *offsets, *range(count + 1))
    Path(f"{prefix}.idx").write_bytes(index)
    Path(f"{prefix}.bin").write_bytes(b"".join(struct.pack(f"<{len(one)}{kind}", *one) for one in sequences))
    return prefix


@pytest.fixture
def corpus(tmp_path):
    generator = np.random.default_rng(0)
    return write_as_megatron_does(tmp_path / "corpus", generator.integers(5, 20, (20, 7)).tolist())


@pytest.fixture
def pretrain(common, model_folder):
    settings = [word for word in common if not word.startswith(("model.path", "data"))]
    shape = ["model.config.hidden_size=32", "model.config.intermediate_size=48"]
    return [*settings, "algo=pretrain", f"model.tokenizer={model_folder}", "data.max_length=8", *shape]


def test_onward_from_a_model_the_losses_are_those_of_stock_transformers(common, corpus, tmp_path):
    words = ["algo=pretrain", "data=megatron", f"data.train={corpus}", "data.split=3,1", "data.max_length=8"]
    before, first, *_ = runs.metrics(
        runs.here(tmp_path / "run", *common, *words, "data.shuffle=false", "hw.peak_tflops=1")
    )
    tokens, stock = torch.from_numpy(np.fromfile(f"{corpus}.bin", "<i4")).long(), tiny.model()

    def mean_loss(windows):
        return sum(stock(w[None], labels=w[None]).loss.item() * (len(w) - 1) for w in windows) / sum(
            len(w) - 1 for w in windows
        )

    assert first["loss"] == pytest.approx(mean_loss([tokens[at : at + 9] for at in (0, 8, 16)]), abs=1e-5)
    assert before["eval/loss"] == pytest.approx(mean_loss([tokens[at : at + 9] for at in range(105, 139, 8)]), abs=1e-5)
    assert before["eval/perplexity"] == pytest.approx(math.exp(before["eval/loss"])) and first["tokens"] == 24
    matrices = sum(parameter.numel() for parameter in stock.parameters() if parameter.ndim == 2)
    assert first["mfu"] == pytest.approx(first["e2e_tps"] * (6 * matrices + 12 * 2 * 32 * 8) / 1e12)


def test_from_scratch_the_weights_follow_the_preset_and_the_seed(pretrain, corpus, tmp_path):
    words = [*pretrain, "data=megatron", f"data.train={corpus}", "optim.lr=0", "train.steps=1", "data.split=[1,0]"]
    one, other = (runs.here(tmp_path / str(seed), *words, f"seed={seed}") for seed in (0, 1))
    model = AutoModelForCausalLM.from_pretrained(one / "final")
    assert (model.config.vocab_size, model.config.num_hidden_layers, model.config.rms_norm_eps) == (
        tiny.VOCABULARY,
        4,
        1e-5,
    )
    weights, up = runs.weights(one), "model.layers.{}.mlp.up_proj.weight"
    assert all(w.std() == pytest.approx(0.021, rel=0.1) if w.ndim == 2 else (w == 1).all() for w in weights.values())
    assert not torch.equal(weights[up.format(0)], weights[up.format(1)])
    assert not torch.equal(weights[up.format(0)], runs.weights(other)[up.format(0)])


def test_a_blend_resumes_exactly(pretrain, corpus, tmp_path):
    other = write_as_megatron_does(tmp_path / "other", [[7, 8, 9] * 3] * 4, code=8, kind="H")
    runs.assert_resumes(
        tmp_path, *pretrain, "data=megatron", f"data.train=[0.7,{corpus},0.3,{other}]", "data.split=3,1"
    )


def test_tokenize_writes_what_pretraining_on_the_text_reads(pretrain, tmp_path):
    (tmp_path / "text").mkdir()
    long = "".join(f"{n}+{n}? a b\n" for n in range(600))
    (tmp_path / "text" / "a.txt").write_bytes(long.replace("\n", "\r\n").encode("utf-16"))
    tiny.write_rows(tmp_path / "text" / "b.jsonl", [{"text": "1+2"}, {"text": "abc"}])
    on_text = [*pretrain, "data=file", f"data.train={tmp_path / 'text'}"]
    tokenize.run(runs.job("tokenize", *on_text, f"output_dir={tmp_path / 'out'}").config, runs.CPU, Peers(), {})
    written, tokenizer = (
        IndexedDataset.open(tmp_path / "out" / "train"),
        AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer"),
    )
    assert written.tokens.tolist() == [
        i for text in (long, "1+2", "abc") for i in [*tokenizer(text).input_ids, tiny.EOS]
    ]
    count = len(written.offsets)
    assert np.fromfile(tmp_path / "out/train.idx", "<i8", offset=34 + 12 * count).tolist() == [
        0,
        count - 2,
        count - 1,
        count,
    ]
    indexed = runs.here(
        tmp_path / "a", *pretrain, "data=megatron", f"data.train={tmp_path}/out/train.bin", "data.split=1,1"
    )
    runs.assert_same(runs.here(tmp_path / "b", *on_text, "data.split=1,1"), indexed, tolerance=0)
    assert "eval/loss" in runs.metrics(indexed)[0]


@pytest.mark.parametrize(
    ("damage", "words", "message"),
    [
        ((".idx", lambda content: content[:-9]), [], "corpus.idx is truncated"),
        ((".idx", lambda content: content[:20]), [], "corpus.idx is truncated"),
        ((".idx", lambda content: b"TNTIDX" + content), [], "no Megatron index"),
        ((".bin", lambda content: content[:-4]), [], "has 556 bytes, and its index says 560"),
        ((".bin", lambda content: content[:-4] + struct.pack("<i", 24)), [], "token id 24, and the model has 24"),
        ((".bin", lambda content: struct.pack("<i", -1) + content[4:]), [], "token id -1"),
        (None, ["data.split=[999,1]"], "left to hold out"),
        (None, ["data.train=[1,a,b]"], "weight,name"),
        (None, ["data.train=absent"], "Cannot read absent.idx"),
        (None, ["data.max_length=9999"], "exceeds the model's context"),
    ],
)
def test_bad_data_is_named(damage, words, message, pretrain, corpus, tmp_path):
    if damage:
        path = corpus.with_suffix(damage[0])
        path.write_bytes(damage[1](path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        runs.here(tmp_path / "run", *pretrain, "data=megatron", f"data.train={corpus}", *words)


def test_a_sentencepiece_file_is_a_tokenizer(tmp_path):
    sentencepiece = pytest.importorskip("sentencepiece")
    lines = [f"what is {a} plus {b}" for a in range(30) for b in range(30)]
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines), model_writer=file, vocab_size=50, model_type="bpe"
        )
    own, tokenizer = (
        sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")),
        sentencepiece_tokenizer(tmp_path / "tokenizer.model"),
    )
    assert tokenizer(lines[77], add_special_tokens=False).input_ids == own.encode(lines[77]) and len(tokenizer) == 50
    tokenizer.save_pretrained(tmp_path / "saved")


@pytest.mark.skipif(not REAL_DATA.exists(), reason="REAL_DATA names no folder")
def test_real_megatron_data_trains_once_the_vocabulary_is_large_enough(pretrain, tmp_path):
    words = [
        *pretrain,
        "data=megatron",
        f"data.train={REAL_DATA}/megatron/ag_news_prompt_inputs_document",
        "data.max_length=64",
    ]
    with pytest.raises(ConfigError, match="token id 250,627"):
        runs.here(tmp_path, *words)
    first, *_, last = runs.metrics(
        runs.here(tmp_path, *words, "model.config.vocab_size=250880", "train.steps=8", "optim.eps=1e-8")
    )
    assert last["eval/loss"] < first["eval/loss"] - 0.5
