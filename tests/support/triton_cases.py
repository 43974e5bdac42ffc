"""What runs in the interpreter's process: comparisons with the portable form, and trials of fault-prone inputs."""

from unittest import mock

import numpy as np
import torch

from tests.support import triton_interpreter
from trainers import kernels
from trainers.data.tree import Tree
from trainers.kernels import dispatch
from trainers.kernels.arguments import (
    BLOCK,
    BUCKET,
    AdamSettings,
    AdamTensors,
    BlockTables,
    LayerCache,
    LogitTransform,
    TreeMask,
)

CPU = torch.device("cpu")
LAST_UNIFORM = 1 - 2**-24


def triton_form():
    from trainers.kernels.triton import TRITON  # not before the process has asked for the interpreter

    return TRITON


def difference(trial, dtype, *shape, shared_memory=227 * 1024):
    """Return how the Triton form differs from the portable one, or None. By default it has an H100's tiles."""
    with mock.patch.object(triton_form(), "shared_memory", return_value=shared_memory):
        return dispatch.compare(triton_form(), dispatch.KernelRequest(trial, shape), dtype, CPU)


def launched_by(function, *arguments):
    """Return the function's result, and the names of the kernels that it has run."""
    triton_interpreter.LAUNCHED.clear()
    return function(*arguments), set(triton_interpreter.LAUNCHED)


def difference_with_flash_kernel(*arguments):
    """The CPU's FlashAttention kernel stands in for the GPU's. Also returns the lengths that it was given."""
    from trainers.kernels.triton import chain_attention

    with (
        mock.patch.object(chain_attention.attention, "can_use_flash_attention", return_value=True),
        mock.patch.object(chain_attention, "attend", wraps=chain_attention.attend) as attend,
    ):
        return difference(*arguments), [len(call.args[0]) for call in attend.call_args_list]


def forest(*groups):
    """Each group is the length of a prompt, and then those of its responses."""
    sequences = []
    for number, (prompt, *responses) in enumerate(groups):
        for index, length in enumerate(responses):
            sequences.append(np.append(np.full(prompt, number), np.full(length, index)))
    return Tree.of(sequences)


def large_pack(form, inputs, shape, groups):
    """Unlike the start-up trial, this keeps the whole window."""
    tree = forest(*groups)
    layer = shape.spec(inputs)._replace(window=shape.window)
    states = [tensor.requires_grad_() for tensor in shape.states(inputs, len(tree.tokens))]
    return inputs.with_gradients(form.pack_attention(*states, layer, TreeMask(tree, inputs.device)), *states)


def long_decode(form, inputs, shape, positions, table_width):
    """Each row is a result of its own, since a long row's small output would be lost beside a short one's."""
    used = [position // BLOCK + 1 for position in positions]
    shuffled = 1 + torch.randperm(sum(used), generator=torch.Generator().manual_seed(0))
    blocks = torch.zeros(len(positions), table_width, dtype=torch.int64)
    for row, own in enumerate(shuffled.split(used)):
        blocks[row, : len(own)] = own
    query, key, value = shape.states(inputs, len(positions))
    cache = LayerCache.allocate(1 + sum(used), key, value, torch.zeros(2, dtype=torch.int64, device=inputs.device))
    for store in (cache.keys, cache.values):
        store.copy_(inputs.normal(*store.shape))
    # A recorded graph knows only the addresses.
    given = cache if form is dispatch.PORTABLE else LayerCache(None, None, cache.addresses)
    tables = BlockTables(blocks.to(inputs.device), torch.tensor(positions, device=inputs.device))
    layer = shape.spec(inputs)._replace(window=shape.window)
    return [*form.decode_attention(query, key, value, layer, given, tables), cache.keys, cache.values]


def decode_beside_stale_slots(form, inputs, shape):
    """Slots past the position hold NaN, except for the portable form, which cannot bear that."""
    query, key, value = shape.states(inputs, 1)
    cache = LayerCache.allocate(1, key, value, torch.zeros(2, dtype=torch.int64))
    for store in (cache.keys, cache.values):
        store.copy_(inputs.normal(*store.shape))
    if form is not dispatch.PORTABLE:
        cache.keys[..., 5:] = cache.values[:, :, 5:] = torch.nan
    tables = BlockTables(torch.tensor([[0]]), torch.tensor([5]))
    return [form.decode_attention(query, key, value, shape.spec(inputs), cache, tables)]


def unaligned(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def gate_of_views(form, inputs, count):
    gate, up = (unaligned(inputs.normal(count)).requires_grad_() for _ in range(2))
    return inputs.with_gradients(form.gated_silu(gate, up), gate, up)


def softmax_of_impossible_tokens(form, inputs, rows, width):
    """The first tile of each row has nothing else, and the slice is updated in place though it is not aligned."""
    raw = unaligned(inputs.normal(rows, width, std=3))
    raw[:, : width // 2] = -torch.inf
    total, entropy = form.softmax_statistics(raw, LogitTransform())
    form.softmax_gradient_(raw, LogitTransform(), torch.cat([total[None], inputs.uniform(2, rows)]))
    return [total, entropy, raw]


def adamw_of_views(form, inputs, count):
    """The buffers' other elements must stay as they are."""
    buffers = [inputs.uniform(count + 4) for _ in range(4)] + [inputs.normal(count + 4)]
    *views, own_copy = (buffer[1:-3] for buffer in buffers)
    step = torch.zeros((), device=inputs.device)
    form.adamw([AdamTensors(*views, step, own_copy)], AdamSettings(0.1, 0.9, 0.99, 1e-8, 0.1, 1.0))
    return buffers


def draw_at_the_edges(form, inputs, vocabulary, temperature):
    """Whole buckets are impossible, the highest logit comes three times, and the random numbers are extreme."""
    logits = inputs.normal(1, vocabulary)
    logits[:, : BUCKET + 3] = logits[:, -5:] = -torch.inf
    logits[:, [BUCKET + 9, BUCKET + 70, 2 * BUCKET + 1]] = 5.0
    uniforms = torch.tensor([[0, 0], [0, LAST_UNIFORM], [LAST_UNIFORM, 0], [LAST_UNIFORM, LAST_UNIFORM]])
    return list(form.draw(logits, torch.zeros(4, dtype=torch.int64), uniforms, temperature, None))


def draw(logits, uniforms, temperature, floors=None, scan_error=0.0):
    """Draw from each row once. `scan_error` is added to every prefix sum, as a parallel scan's rounding might be."""
    import triton.language as tl

    scan = tl.cumsum
    with mock.patch.object(tl, "cumsum", lambda weights, axis: scan(weights, axis) + scan_error):
        return triton_form().draw(logits, torch.arange(len(logits)), uniforms, temperature, floors)


def softmax_of(raw):
    statistics = triton_form().softmax_statistics(raw, LogitTransform())
    return statistics, triton_form().softmax_gradient_(raw, LogitTransform(), torch.ones(3, len(raw)))


def whole_model(case, mode):
    """Return what a tiny model samples, its log-probs of that, and its gradients, with hw.kernels=`mode`."""
    from tests.support import runs, tiny
    from trainers.config.schema import Config, TrainConfig
    from trainers.data.sample import Sample
    from trainers.models.causal_lm import PackedLM
    from trainers.models.fast_path import wrap_causal_lm
    from trainers.rollout.base import Request, Sampling
    from trainers.rollout.builtin import BuiltinSampler

    with mock.patch.object(dispatch, "native_backend", return_value=triton_form()):
        kernels.start("portable", CPU)
        model = wrap_causal_lm(tiny.model(case), 0.8, 128)
        assert isinstance(model, PackedLM)
        kernels.start(mode, CPU)
        prompt = np.arange(BLOCK - 2, dtype=np.int32) % tiny.VOCABULARY
        with BuiltinSampler(Config(train=TrainConfig(micro_tokens=128)), runs.CPU).serve(
            model, lambda: None
        ) as generate:
            ((_, responses),) = generate([Request(prompt, (0,))], Sampling(2, 5, frozenset(), 0.8))
        samples = [Sample(prompt, one.ids, np.ones(len(one.ids), dtype=bool)) for one in responses]
        (pack,) = model.split(samples, 128)
        log_probs, entropy, _ = model(pack)
        (log_probs.sum() + entropy.sum()).backward()
        trained = [weight for weight in model.parameters() if weight.grad is not None]
        return {
            "tokens": [one.ids for one in responses],
            "sampled log-probs": [one.log_probs for one in responses],
            "log-probs": log_probs.detach().numpy(),
            "gradients": [weight.grad.numpy() for weight in trained],
        }
