"""The C and portable forms against formulas in float64, and against torch's own optimizer."""

import numpy as np
import pytest
import torch

from tests.support import runs
from trainers import kernels
from trainers.data.tree import Tree
from trainers.kernels import BLOCK, AttentionSpec, AttentionWindow

CPU = runs.CPU.torch_device


def random_layer(random):
    """Returns the layer, and the [heads, width] of its query, key and value."""
    kv_heads, group = int(random.integers(1, 4)), int(random.choice([1, 2, 3, 7, 12]))
    width, value_width = (int(size) for size in random.choice([6, 16, 64, 80], size=2))
    reach = [AttentionWindow(), AttentionWindow(sliding=int(random.integers(1, 90))), AttentionWindow(chunk=50)][
        random.integers(3)
    ]
    sinks = torch.randn(kv_heads * group, requires_grad=True) if random.random() < 0.4 else None
    layer = AttentionSpec(width**-0.5, reach, 2.0 if random.random() < 0.4 else None, sinks)
    return layer, [(kv_heads * group, width), (kv_heads, width), (kv_heads, value_width)]


def attention_of_one_sequence(query, key, value, layer):
    query, key, value = (states.double() for states in (query, key, value))
    key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * layer.scale
    if layer.softcap:
        scores = layer.softcap * torch.tanh(scores / layer.softcap)
    at, read = torch.arange(len(key))[-len(query) :, None], torch.arange(len(key))
    allowed = (read <= at) & (at - read < (layer.window.sliding or 10**9))
    if layer.window.chunk:
        allowed &= at // layer.window.chunk == read // layer.window.chunk
    weights = scores.exp() * allowed
    sink = 0 if layer.sinks is None else layer.sinks.double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(-1, keepdim=True) + sink), value)


@pytest.mark.parametrize("seed", range(12))
def test_attention_over_any_tree_is_that_of_each_sequence(seed, form):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    layer, sizes = random_layer(random)
    longest = [1, 8, 200][seed % 3]
    sequences = [random.random(random.integers(1, longest + 1)) < 3 / longest for _ in range(random.integers(1, 9))]
    tree = Tree.of(sorted(sequences, key=list))
    states = [torch.randn(len(tree.tokens), *size, requires_grad=True) for size in sizes]
    output = kernels.pack_attention(*states, layer, kernels.TreeMask(tree, CPU))

    got = torch.cat([output[path] for path in tree.paths])
    due = torch.cat([attention_of_one_sequence(*(one[path] for one in states), layer) for path in tree.paths]).float()
    trained, grad = [one for one in (*states, layer.sinks) if one is not None], torch.randn_like(due)
    results = [[one, *torch.autograd.grad(one, trained, grad)] for one in (got, due)]
    torch.testing.assert_close(*results, atol=5e-5, rtol=2e-5)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_decoding_from_any_blocks_is_the_attention_of_each_sequence(seed, form):
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    layer, sizes = random_layer(random)
    lengths = random.integers(1, 20 * BLOCK, size=seed % 4 + 1)
    blocks = torch.randperm(20 * len(lengths)).view(-1, 20)
    sequences = [[torch.randn(length, *size) for size in sizes] for length in lengths]
    cache = kernels.LayerCache.allocate(blocks.numel(), *sequences[0][1:], torch.zeros(2, dtype=torch.int64))
    for store in (cache.keys, cache.values):
        store.normal_(std=100)  # what earlier sequences have left
    for table, (_, key, value) in zip(blocks, sequences, strict=True):
        past = torch.arange(len(key) - 1)
        cache.write(table[past // BLOCK], past % BLOCK, key[:-1], value[:-1])

    newest = [torch.stack([states[-1] for states in kind]) for kind in zip(*sequences, strict=True)]
    got = kernels.decode_attention(*newest, layer, cache, kernels.BlockTables(blocks, torch.tensor(lengths - 1)))
    due = torch.cat([attention_of_one_sequence(query[-1:], key, value, layer) for query, key, value in sequences])
    torch.testing.assert_close(got, due.float(), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("softcap", [None, 1e4])
def test_scores_stay_in_fp32_where_bf16_would_erase_their_differences(softcap, form):
    """Qwen2's keys have a large bias, so its scores are large and differ little."""
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 20, 2, 16).bfloat16()
    query[..., 0], key[..., 0] = 64, 64
    layer, tree = AttentionSpec(0.125, AttentionWindow(), softcap, None), Tree.of([np.zeros(20)])
    due = attention_of_one_sequence(query, key, value, layer)
    packed = kernels.pack_attention(query, key, value, layer, kernels.TreeMask(tree, CPU))
    torch.testing.assert_close(packed.double(), due, atol=0.01, rtol=0.01)

    cache = kernels.LayerCache.allocate(1, key, value, torch.zeros(2, dtype=torch.int64))
    cache.write(torch.zeros(19, dtype=torch.int64), torch.arange(19), key[:-1], value[:-1])
    tables = kernels.BlockTables(torch.tensor([[0]]), torch.tensor([19]))
    decoded = kernels.decode_attention(query[-1:], key[-1:], value[-1:], layer, cache, tables)
    torch.testing.assert_close(decoded.double(), due[-1:], atol=0.01, rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("outputs", "width"), [(1, 2), (50, 33), (333, 130)])
def test_the_linear_layer_at_every_number_of_rows(outputs, width, dtype):
    # Small whole numbers make every sum exact.
    weight, bias = torch.randint(-1, 2, (outputs, width)).to(dtype), torch.randint(-9, 9, (outputs,)).to(dtype)
    layer = kernels.few_row_linear(weight, bias)
    for rows in range(135):
        inputs = torch.randint(-1, 2, (1, rows, width)).to(dtype)
        assert torch.equal(layer(inputs).double(), inputs.double() @ weight.double().T + bias)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_adamw_is_torchs_on_the_scaled_gradient_and_its_copy_is_torchs_rounding(dtype, form):
    torch.manual_seed(0)
    masters = [torch.randn(70_001), torch.randn(1), torch.randn(0), torch.randn(5, 7).T]
    expected = [master.clone() for master in masters]
    optimizer = torch.optim.AdamW(expected, lr=0.1, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.2)
    parameters = [
        kernels.AdamTensors(
            master, *(torch.zeros_like(master) for _ in range(3)), torch.zeros(()), dtype and master.to(dtype)
        )
        for master in masters
    ]
    for _ in range(3):
        for one, other in zip(parameters, expected, strict=True):
            other.grad = one.grad.normal_() * 0.3
        optimizer.step()
        kernels.adamw(parameters, kernels.AdamSettings(0.1, 0.9, 0.99, 1e-3, 0.2, grad_factor=0.3))
    torch.testing.assert_close(masters, expected, atol=1e-6, rtol=1e-6)
    assert all(one.step == 3 for one in parameters)
    assert dtype is None or all(torch.equal(one.copy, one.master.to(dtype)) for one in parameters)


def test_a_likely_targets_small_gradient_survives_bf16(form):
    hidden = torch.tensor([[1.0, 0.0]], dtype=torch.bfloat16)
    weight = torch.tensor([[8.0, 0.0], [0.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    targets = kernels.Targets(np.array([0, 0]), np.array([0, 0]), CPU)
    kernels.log_probs(hidden, weight, None, kernels.LogitTransform(), targets)[0].sum().backward()
    other = 1 / (1 + np.exp(8))
    assert weight.grad[:, 0].tolist() == pytest.approx([2 * other, -2 * other], rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_what_is_not_finite_stays_so(poison, dtype, form):
    """An update is skipped, and fp16's scale lowered, by what reaches the gradient's norm."""
    mask, layer = kernels.TreeMask(Tree.of([np.zeros(9)]), CPU), AttentionSpec(1.0, AttentionWindow(), None, None)
    targets = kernels.Targets(np.arange(9), np.arange(9), CPU)
    other = torch.rand(9, 2, 8).to(dtype) + 0.5
    operations = [
        lambda x: kernels.rms_norm(x, other[0, 0], 1e-6),
        lambda x: kernels.gated_silu(x, other),
        lambda x: kernels.rotate(x, other[:, 0], other[:, 1]),
        lambda x: kernels.pack_attention(other, x, other, layer, mask),
        lambda x: kernels.log_probs(x.flatten(1), other.flatten(1), None, kernels.LogitTransform(), targets)[0],
    ]
    for operation in operations:
        poisoned = other.clone()
        poisoned[4, 1, 3] = poison
        assert not operation(poisoned).isfinite().all()
        clean = other.clone().requires_grad_()
        output = operation(clean)
        grad = torch.ones_like(output)
        grad[4] = poison
        assert not torch.autograd.grad(output, clean, grad)[0].isfinite().all()
