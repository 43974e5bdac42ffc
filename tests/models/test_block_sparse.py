"""All but the compiled kernel, which tests/test_gpu.py runs."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from tests.models.test_fast_path import make_samples
from tests.support import tiny
from trainers.data.tree import grow_trees
from trainers.models import block_sparse
from trainers.models.attention import Reach
from trainers.models.block_sparse import BLOCK, BlockSparseAttention
from trainers.models.paths import choose_path
from trainers.models.tree_attention import TreeAttention


@pytest.mark.parametrize("reach", [Reach(), Reach(window=300), Reach(chunk=400)], ids=str)
def test_the_listed_blocks_hold_just_what_each_sequence_reads(reach):
    samples = make_samples(prompt_lengths=(700, 3), response_lengths=(2, 140, 500))
    ((_, tree),) = grow_trees([sample.inputs for sample in samples], 9999)
    mask = block_sparse.block_mask(tree, reach, torch.device("cpu"))
    size = mask.shape[-1]
    due = torch.eye(size, dtype=torch.bool)
    for path in tree.paths:
        for position, first in enumerate(reach.first(torch.arange(len(path))).tolist()):
            due[path[position], path[first : position + 1]] = True

    def spread(counts, indices):
        blocks = torch.zeros(size // BLOCK, size // BLOCK, dtype=torch.bool)
        for row, (count, listed) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
            blocks[row, listed[:count]] = True
        return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    partly, fully = spread(mask.kv_num_blocks, mask.kv_indices), spread(mask.full_kv_num_blocks, mask.full_kv_indices)
    index = torch.arange(size)
    assert torch.equal(fully | (partly & mask.mask_mod(0, 0, index[:, None], index)), due)
    assert fully.any() and not (partly & fully).any() and (partly | fully).float().mean() < 0.4


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("case", ["llama", "gemma2_soft_caps", "llama4_chunks"])
@torch.no_grad()
def test_uncompiled_it_gives_the_stock_models_log_probs(case, monkeypatch):
    monkeypatch.setattr(block_sparse, "_kernel", lambda: flex_attention)
    model = choose_path(tiny.model(case), 1.0, 64)
    model.attention = BlockSparseAttention
    (pack,) = model.split(make_samples(), 4096)
    expected = [tiny.stock_log_probs(tiny.model(case), s.prompt_ids, s.response_ids)[s.loss_mask] for s in pack.samples]
    torch.testing.assert_close(model(pack).log_probs, torch.cat(expected), atol=5e-5, rtol=0)


def dense(error=1.0):
    def kernel(query, key, value, score_mod, mask, scale, enable_gqa):
        index = torch.arange(query.shape[2])
        allowed = mask.mask_mod(0, 0, index[:, None], index)
        key = key * error + key.detach() * (1 - error)
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, allowed, scale=scale, enable_gqa=True
        )

    return kernel


@pytest.mark.parametrize(
    ("case", "kernel", "notice"),
    [
        ("llama", dense(), None),
        ("llama", dense(error=1.1), "its results differ"),
        ("llama", np.sum, "it fails here"),
        ("gpt_oss_sinks", dense(), "no attention sinks"),
    ],
    ids=["right", "wrong gradient", "failing", "sinks"],
)
def test_a_kernel_is_used_only_if_it_agrees_with_the_portable_path(case, kernel, notice, monkeypatch, caplog):
    monkeypatch.setattr(block_sparse, "_kernel", lambda: kernel)
    model = choose_path(tiny.model(case), 1.0, 64)
    chosen = block_sparse.choose.__wrapped__(model.demands, torch.bfloat16, model.device)
    assert chosen is (TreeAttention if notice else BlockSparseAttention)
    assert notice in caplog.text if notice else not caplog.text
