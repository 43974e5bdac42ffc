"""The operations, and what each promises. Each hands its work to the form that has passed its trial at these shapes."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trainers.kernels import probes
from trainers.kernels.arguments import AdamSettings, AdamTensors, AttentionSpec, BlockTables, LayerCache, TreeMask
from trainers.kernels.dispatch import select_backend
from trainers.kernels.portable import PortableBackend


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalize the last dimension in fp32, and scale it by `weight`, which has the same dtype as `hidden`."""
    return select_backend(probes.rms_norm, hidden, hidden.shape[-1]).rms_norm(hidden, weight, eps)


def gated_silu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up, for tensors of one shape and dtype."""
    return select_backend(probes.gated_silu, gate).gated_silu(gate, up)


def rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each head's two halves, as Llama does. `states` is [tokens, heads, width], and the angles [tokens, width].

    All have one dtype. The angles get no gradient.
    """
    return select_backend(probes.rotate, states, *states.shape[1:]).rotate(states, cos, sin)


def pack_attention(query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
    """Attend over a prefix tree, with scores in fp32.

    All tensors are [tokens, heads, width]. Keys and values may have fewer heads, and values another width.
    """
    key, value = _in_dtype_of(query, key, value)
    backend = select_backend(probes.pack_attention, query, probes.AttentionShape.of(query, value, spec))
    return backend.pack_attention(query, key, value, spec, mask)


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
) -> Tensor:
    """Store each row's newest key and value in the cache, and attend over all of that row's, with scores in fp32.

    The tensors are [rows, heads, width], and the cache has the query's dtype. The block that a row writes to must be
    its own. There is no gradient.
    """
    key, value = _in_dtype_of(query, key, value)
    backend = select_backend(probes.decode_attention, query, probes.AttentionShape.of(query, value, spec))
    return backend.decode_attention(query, key, value, spec, cache, tables)


def few_row_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """Return a linear layer for decoding. It reads these tensors where they are, and has no gradient."""
    return select_backend(probes.linear, weight, *weight.shape, bias is not None).linear(weight, bias)


def draw(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_k: int | None, top_p: float
) -> tuple[Tensor, Tensor]:
    """Draw a token for each sample from its row of the fp32 `logits`, with its two random numbers in `uniforms`.

    Returns the tokens, and their log-probs at the temperature, before top-k and top-p. A temperature of 0 takes the
    likeliest token, and gives its log-prob at 1. Logits that are not finite give a valid token and a log-prob of NaN.
    """
    floors = _floors(logits, temperature, top_k, top_p) if temperature else None
    backend = select_backend(probes.draw, logits, logits.shape[1], temperature == 0, floors is not None)
    return backend.draw(logits, rows, uniforms, temperature, floors)


def adamw(parameters: Sequence[AdamTensors], settings: AdamSettings) -> None:
    """Take a step on the gradients times `settings.grad_factor`, and refresh the copies. It uses the gradients up."""
    by_form: dict[PortableBackend, list[AdamTensors]] = defaultdict(list)
    for one in parameters:
        computed_with = one.master if one.copy is None else one.copy
        by_form[select_backend(probes.adamw, computed_with)].append(one)
    for backend, own in by_form.items():
        backend.adamw(own, settings)


def _in_dtype_of(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Cast the rare key or value that a family leaves in another precision."""
    if key.dtype == value.dtype == query.dtype:
        return key, value
    return key.to(query.dtype), value.to(query.dtype)


def _floors(logits: Tensor, temperature: float, top_k: int | None, top_p: float) -> Tensor | None:
    """Return each row's lowest logit that may be drawn: of its top k, the fewest that hold `top_p` of their mass."""
    if top_k is None and top_p == 1:
        return None
    vocabulary = logits.shape[1]
    top = logits.topk(min(top_k or vocabulary, vocabulary)).values
    if top_p == 1:
        return top[:, -1]
    mass = (top / temperature).softmax(-1).cumsum(-1)
    last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp(max=top.shape[1] - 1)
    return top.gather(1, last)[:, 0]
