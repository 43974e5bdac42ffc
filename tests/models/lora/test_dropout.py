"""An adapter's dropout."""

import json

import numpy as np
import pytest
import torch

from tests.support import runs, tiny
from trainers.data.pack import make_packs
from trainers.data.sample import Sample
from trainers.models.lora import dropout

WORDS = ["model.lora.rank=2", "model.lora.dropout=0.3"]


def kept(name, *key):
    layer = torch.nn.Identity()
    dropout.attach({name: layer}, 0.25)
    (pack,) = make_packs([Sample(np.zeros(400, int), np.zeros(1, int), np.ones(1, bool))], 400, runs.CPU.torch_device)
    with dropout.during_update(*key), dropout.over(pack, lambda _, keys: keys):
        return layer(torch.full((400, 300), 0.75))


def test_masks_have_the_rate_keep_the_mean_and_are_independent():
    masks = [kept("a", 0, 1), kept("b", 0, 1), kept("a", 0, 2)]
    first = masks[0]
    assert first.unique().tolist() == [0, 1] and torch.equal(first, kept("a", 0, 1))
    assert first.mean() == pytest.approx(0.75, abs=0.005)
    for other in [*masks[1:], first.roll(1, 0), first.roll(1, 1)]:
        assert (first * other).mean() == pytest.approx(0.75**2, abs=0.007)
    assert first.mean(0).std() == pytest.approx((0.75 * 0.25 / 400) ** 0.5, rel=0.2)
    assert first.mean(1).std() == pytest.approx((0.75 * 0.25 / 300) ** 0.5, rel=0.2)


@pytest.mark.parametrize("case", ["llama", "bloom_alibi"])
def test_it_changes_the_update_alone_and_packs_do_not_change_it(case, sft, tmp_path):
    words = [*sft, f"model.path={tiny.save(tmp_path / 'model', case)}", runs.HELD_OUT]
    run = runs.here(tmp_path / "run", *words, *WORDS)
    runs.assert_same(
        runs.here(tmp_path / "small", *words, *WORDS, "train.micro_tokens=1", "model.gradient_checkpointing=true"), run
    )
    rows, plain_rows = runs.metrics(run), runs.metrics(runs.here(tmp_path / "plain", *words, WORDS[0]))
    assert rows[0]["eval/loss"] == plain_rows[0]["eval/loss"] and rows[1]["grad_norm"] != plain_rows[1]["grad_norm"]
    assert json.loads((run / "final/adapter_config.json").read_text())["lora_dropout"] == 0.3


def test_a_resume_draws_the_same_masks(small, tmp_path):
    runs.assert_resumes(tmp_path, *small, "algo=grpo", *WORDS)
