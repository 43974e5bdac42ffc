"""What several kernels, or their launchers, have in common."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from trainers.kernels.arguments import AttentionSpec
from trainers.kernels.native import Unsupported, contiguous
from trainers.kernels.sizes import next_power_of_two

Launch = Callable[..., None]  # `TritonBackend.launch`

ALIGNMENT = 16  # bytes in the widest load
MAX_HEAD_WIDTH = 256  # The tiles of a wider one do not fit in shared memory.
SMALLEST_PRODUCT = 16  # in each dimension of `tl.dot`

LOG2_E = tl.constexpr(1.4426950408889634)  # Attention takes its exponentials in base 2, as the hardware does.
LOWEST = tl.constexpr(-1e30)  # A running maximum starts here, since -inf minus -inf is NaN.


def aligned(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor whose address allows the widest loads. Only a rare view has to be copied."""
    tensor = contiguous(tensor)
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def padded_width(width: int) -> int:
    """Return the width of a tile that holds a head."""
    return max(SMALLEST_PRODUCT, next_power_of_two(width))


def head_constants(query: Tensor, value: Tensor, spec: AttentionSpec) -> dict[str, int]:
    """Return the constants that every attention kernel takes."""
    _, heads, width = query.shape
    _, kv_heads, value_width = value.shape
    if max(width, value_width) > MAX_HEAD_WIDTH:
        raise Unsupported(f"its heads are wider than {MAX_HEAD_WIDTH}")
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "WIDTH": width,
        "VALUE_WIDTH": value_width,
        "PADDED_WIDTH": padded_width(width),
        "PADDED_VALUE_WIDTH": padded_width(value_width),
        "HAS_CAP": bool(spec.softcap),
    }


def score_factors(spec: AttentionSpec) -> tuple[float, float]:
    """Return `inner` and `outer`. A score in base 2 is `squash(query @ key, inner) * outer`."""
    if spec.softcap:
        return spec.scale / spec.softcap, spec.softcap * LOG2_E.value
    return 1.0, spec.scale * LOG2_E.value


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def squash(products: tl.tensor, inner: tl.tensor, HAS_CAP: tl.constexpr) -> tl.tensor:
    """Apply the inner part of a soft cap, if there is one. See `score_factors`."""
    if HAS_CAP:
        products = tanh(products * inner)
    return products


@triton.jit
def softmax_step(
    scores: tl.tensor, outer: tl.tensor, values: tl.tensor, peak: tl.tensor, mass: tl.tensor, mixed: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Add a block of keys to an online softmax. `mass` sums the weights, and `mixed` the weighted values."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * outer)
    weights = tl.exp2(scores * outer - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    mass = mass * fade + tl.sum(weights, 1)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee")
    return new_peak, mass, mixed


@triton.jit
def pointer_at(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Load the address of a whole allocation. Without the promise that it is aligned, no load would be a vector."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)
