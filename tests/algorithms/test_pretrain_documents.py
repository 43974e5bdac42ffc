"""Document masks, z-loss, a budget in tokens, and each source's figures."""

import itertools
import math

import numpy as np
import pytest
import torch

from tests.support import corpora, runs, tiny
from trainers.algorithms.context import Context
from trainers.algorithms.pretrain import Pretrain
from trainers.commands import preview
from trainers.config.errors import ConfigError
from trainers.data.corpus.windows import TokenWindows
from trainers.distributed.peers import Peers

MASKED = ["data.mask_documents=true", "algo.z_loss=0.1"]
ONE_PLAIN_STEP = ["train.steps=1", "optim._target_=torch.optim.SGD", "optim.lr=1", "optim.max_grad_norm=0"]


@pytest.fixture(scope="module")
def documents():
    return {"web": corpora.random_documents(0), "code": corpora.random_documents(1, count=12, with_eos=False)}


@pytest.fixture(scope="module")
def root(documents, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpora")
    for name, ids in documents.items():
        corpora.write(folder / name, ids)
    return folder


@pytest.fixture(scope="module")
def blend(common, root):
    return [*corpora.keys(common, f"[2,{root}/web,1,{root}/code]"), "data.split=3,1"]


def stock_sums(model, documents):
    """Return the summed cross-entropy, the summed squared log-partition and the targets, one document at a time."""
    loss, z_loss, targets = 0, 0, 0
    for ids in (torch.tensor([ids]) for ids in documents if len(ids) > 1):
        output = model(ids, labels=ids)
        loss = loss + output.loss * (ids.numel() - 1)
        z_loss = z_loss + output.logits[0, :-1].logsumexp(-1).square().sum()
        targets += ids.numel() - 1
    return loss, z_loss, targets


def cut_at_windows(documents, length):
    numbered = [(number, token) for number, ids in enumerate(documents) for token in ids]
    windows = [numbered[at : at + length + 1] for at in range(0, len(numbered) - 1, length)]
    return [[token for _, token in part] for one in windows for _, part in itertools.groupby(one, lambda x: x[0])]


@pytest.mark.parametrize(("kind", "length"), [("web", 512), ("web", 8), ("code", 8), ("text", 512)])
def test_the_gradient_is_that_of_stock_transformers_on_each_document(kind, length, documents, root, common, tmp_path):
    ids = documents.get(kind)
    data = [f"data.train={root / kind}", f"data.eval={root / kind}"]
    if kind == "text":
        texts = ["1+2? abc", "a", "12<eos>34 de", "1+2? d"]  # An EOS within a document does not end it.
        ids = [[*tiny.tokenizer().encode(text), tiny.EOS] for text in texts]
        path = tiny.write_rows(tmp_path / "text.jsonl", [{"text": text} for text in texts])
        data = ["data=file", f"data.train={path}", f"data.eval={path}"]
    pieces = cut_at_windows(ids, length)
    windows = math.ceil((sum(map(len, ids)) - 1) / length)
    words = [word for word in corpora.keys(common, root) if not word.startswith(("optim", "data.train"))]
    sizes = [f"data.max_length={length}", f"train.batch_size={windows}", "hw.peak_tflops=1"]
    run = runs.here(tmp_path / "run", *words, *data, *sizes, *MASKED, *ONE_PLAIN_STEP)

    stock = tiny.model()
    loss, z_loss, targets = stock_sums(stock, pieces)
    ((loss + 0.1 * z_loss) / targets).backward()
    trained = runs.weights(run)
    for name, parameter in stock.named_parameters():
        torch.testing.assert_close(parameter.detach() - trained[name], parameter.grad, atol=2e-5, rtol=1e-4)

    before, step = runs.metrics(run)
    cross_entropy = loss.item() / targets
    assert [before["eval/loss"], math.log(step["perplexity"])] == pytest.approx([cross_entropy] * 2, abs=1e-5)
    assert step["z_loss"] == pytest.approx(z_loss.item() / targets, rel=1e-5)
    assert step["loss"] == pytest.approx(step["cross_entropy"] + 0.1 * step["z_loss"], rel=1e-5)
    assert (step["data/target_tokens"], step["tokens"]) == (targets, sum(map(len, ids)) - 1)
    matrices = sum(parameter.numel() for parameter in stock.parameters() if parameter.ndim == 2)
    flops = sum((len(piece) - 1) * (6 * matrices + 12 * 2 * 32 * (len(piece) - 1)) for piece in pieces)
    assert step["mfu"] == pytest.approx(flops / step["timing/all"] / 1e12)


def test_each_source_has_its_own_loss_and_epochs(documents, root, common, tmp_path, capsys):
    words = [*corpora.keys(common, f"[1,{root}/web,1,{root}/code]"), "data.max_length=512", "train.batch_size=2"]
    held_out = {name: corpora.random_documents(seed) for seed, name in enumerate(documents, 2)}
    for name, ids in held_out.items():
        corpora.write(tmp_path / name, ids)
    both = f"data.eval=[{tmp_path}/web,{tmp_path}/code]"
    before, first, second = runs.metrics(runs.here(tmp_path / "run", *words, both, "train.steps=2", *MASKED))

    for name in documents:
        for row, key, ids in ((first, "sources", documents[name]), (before, "eval/sources", held_out[name])):
            loss, _, targets = stock_sums(tiny.model(), ids)
            assert row[f"{key}/{name}/loss"] == pytest.approx(loss.item() / targets, abs=1e-5)
        assert second[f"sources/{name}/epoch"] == 2
    assert second["tokens_seen"] == first["tokens"] + second["tokens"]
    assert f"code: {sum(map(len, documents['code']))} tokens, 50.0% of the blend, 2 epochs" in capsys.readouterr().out


def test_a_rank_opens_only_its_own_windows(blend, monkeypatch):
    config = runs.job(*blend, *MASKED, "train.batch_size=64", "train.steps=1", "hw.peak_tflops=1").config
    peers = Peers()
    algorithm = Pretrain(Context(config, runs.CPU, peers))
    peers.rank, peers.size = 3, 16
    opened, sequences = [], TokenWindows.sequences
    monkeypatch.setattr(TokenWindows, "sequences", lambda *given: opened.append(given) or sequences(*given))
    monkeypatch.setattr(peers, "all_reduce_dict", dict)
    assert len(list(algorithm.batches(None, 1))) == 1 and len(opened) == 4


def test_preview_shows_each_document_by_itself(common, tmp_path, capsys):
    tokenizer = tiny.tokenizer()
    corpus = corpora.write(tmp_path / "c", [tokenizer.encode(text) for text in ("abc", "1", "2345678", "de")])
    words = [*corpora.keys(common, corpus), "data.eval=null", "data.shuffle=false", "preview_rows=2"]
    runs.call(preview, tmp_path, *words, "data.mask_documents=true")
    assert [line for line in capsys.readouterr().out.splitlines() if line.endswith("⟧")] == [
        "a⟦bc⟧",
        "2⟦3456⟧",
        "6⟦78⟧",
        "d⟦e⟧",
    ]


def test_held_out_documents_with_nothing_to_predict_are_refused(blend, tmp_path):
    singles = corpora.write(tmp_path / "singles", [[5], [6], [7]])
    with pytest.raises(ConfigError, match="single token"):
        runs.here(tmp_path / "run", *blend, *MASKED, f"data.eval={singles}")


def test_a_masked_blend_resumes_exactly(blend, tmp_path):
    runs.assert_resumes(tmp_path, *blend, *MASKED)


def test_a_budget_in_tokens_ends_the_run_and_can_be_raised_for_the_decay(common, tmp_path, caplog):
    corpus = corpora.write(tmp_path / "c", [np.arange(5, 23).tolist()])  # Its windows have 8, 8 and 1 targets.
    words = [*corpora.keys(common, corpus), "data.eval=null", "train.batch_size=2", "optim.schedule=wsd"]
    stable = [*words, "train.tokens=48", "optim.decay=0"]
    seen = [row["tokens_seen"] for row in runs.metrics(runs.here(tmp_path / "run", *stable))]
    assert seen[-2] < 48 <= seen[-1] and len(seen) > 3
    assert len(runs.metrics(runs.here(tmp_path / "run", *stable))) == len(seen)
    with pytest.raises(ConfigError, match=r"past the end of this run\. Raise train\.tokens"):
        runs.here(tmp_path / "run", *stable, "train.tokens=9")

    decayed = [*words, "train.tokens=1e2", "optim.decay=4"]
    runs.assert_same(runs.here(tmp_path / "run", *decayed), runs.here(tmp_path / "whole", *decayed), tolerance=0)
    rows = runs.metrics(tmp_path / "run")
    assert [row["lr"] for row in rows[-5:]] == pytest.approx([1e-2, 1e-2, 7.5e-3, 5e-3, 2.5e-3])
    assert [row["tokens_seen"] for row in rows] == list(itertools.accumulate(row["tokens"] for row in rows))
    assert "the rate jumps" not in caplog.text
    runs.here(tmp_path / "run", *decayed, "train.tokens=110")
    assert "the rate jumps" in caplog.text


def test_a_budget_replaces_a_presets_steps():
    train = runs.job("algo=pretrain", "train.tokens=2e9").config.train
    assert (train.steps, train.tokens) == (None, 2e9)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.tokens=9 train.steps=2", "Give one of them"),
        ("train.tokens=9.5", "a whole number"),
        ("algo=sft train.tokens=9", "no effect under algo=sft"),
        ("algo=sft data.mask_documents=true", "no effect under algo=sft"),
        ("optim.decay=5", "without optim.schedule=wsd"),
    ],
)
def test_keys_that_clash_are_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        runs.job("algo=pretrain", *words.split())


def test_a_run_too_short_for_its_schedule_is_refused(blend, tmp_path):
    with pytest.raises(ConfigError, match="take 2 and 3 steps, and the run has 4"):
        runs.here(tmp_path, *blend, "train.steps=4", "optim.schedule=wsd", "optim.warmup=2", "optim.decay=3")


@pytest.mark.launch
def test_ranks_train_what_one_process_does(blend, root, tmp_path):
    words = [*blend, *MASKED, "train.steps=2", "train.micro_tokens=12"]
    first = runs.here(tmp_path / "first", *words)
    other_data = [f"data.train=[1,{root}/code,1,{root}/web]", "data.max_length=13", "train.batch_size=1"]
    stage = [*words, f"train.stage_from={first}", *other_data, "algo.loss_aggregation=seq-mean-token-mean"]
    by_sequence = [*words, "algo.loss_aggregation=seq-mean-token-mean"]
    trials = {
        "ddp": [*by_sequence, "engine=ddp"],
        **{degree: [*words, "engine=mesh", f"engine.{degree}=2"] for degree in ("cp", "tp", "pp")},
        "stage": [*stage, "engine=mesh"],
    }
    runs.on_ranks(2, {tmp_path / name: keys for name, keys in trials.items()})
    expected = {"ddp": runs.here(tmp_path / "one", *by_sequence), "stage": runs.here(tmp_path / "second", *stage)}
    for name in trials:
        assert not [path.read_text() for path in (tmp_path / name).glob("error-*")]
        runs.assert_same(tmp_path / name, expected.get(name, first))
