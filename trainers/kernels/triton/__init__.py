"""The operations in Triton, for NVIDIA's and AMD's GPUs. Each file has one job's kernels and what launches them.

Triton compiles a kernel again for a new constant, and for an integer or address of another divisibility. A failure
then would end the run, so the start-up probe must meet every version. Constants therefore hold only what a probe's
shape fixes, and every other argument is either `aligned` or listed under `do_not_specialize`.
"""

import functools
from typing import Any

import triton
from torch import Tensor

from trainers.kernels.arguments import (
    AdamTensors,
    AttentionSpec,
    BlockTables,
    Convolution,
    LayerCache,
    LogitTransform,
    ScanInputs,
    ScanSpec,
    StateCache,
    StateSlots,
    TreeMask,
)
from trainers.kernels.native import AdamFactors, NativeBackend
from trainers.kernels.triton import (
    adamw,
    blocks,
    chain_attention,
    decode_attention,
    draw,
    families,
    grouped_product,
    logits,
    pack_attention,
    recurrence,
)
from trainers.kernels.triton.tiles import MIN_SHARED_MEMORY


class TritonBackend(NativeBackend):
    """It inherits `rms_norm` and `linear`, since torch has a fused kernel for one and the vendor's BLAS the other."""

    name = "triton"

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Start a kernel. `constants` also has the compiler's options."""
        kernel[grid](*arguments, **constants)

    def shared_memory(self, like: Tensor) -> int:
        """Return how many bytes of shared memory a program may use on this tensor's device."""
        if like.is_cpu or like.is_meta:  # There is no driver to ask.
            return MIN_SHARED_MEMORY
        return _shared_memory(like.device.index)

    def gate_forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return blocks.gate_forward(self.launch, gate, up)

    def gate_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.gate_backward(self.launch, grad, gate, up)

    def rotation(self, states: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> Tensor:
        return blocks.rotation(self.launch, states, cos, sin, is_backward)

    def pack_attention(self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask) -> Tensor:
        if chain_attention.serves(query, key, value, spec, mask):
            return chain_attention.attend(query, key, value, spec)
        return super().pack_attention(query, key, value, spec, mask)

    def attention_forward(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, mask: TreeMask
    ) -> tuple[Tensor, Tensor]:
        return pack_attention.forward(self.launch, self.shared_memory(query), query, key, value, spec, mask)

    def attention_backward(
        self,
        grad: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        output: Tensor,
        logsumexp: Tensor,
        spec: AttentionSpec,
        mask: TreeMask,
    ) -> tuple[Tensor, Tensor, Tensor]:
        shared_memory = self.shared_memory(query)
        return pack_attention.backward(
            self.launch, shared_memory, grad, query, key, value, output, logsumexp, spec, mask
        )

    def decode_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spec: AttentionSpec, cache: LayerCache, tables: BlockTables
    ) -> Tensor:
        return decode_attention.attend(self.launch, self.shared_memory(query), query, key, value, spec, cache, tables)

    def convolve_sequence(self, inputs: Tensor, convolution: Convolution) -> Tensor:
        return families.convolve(inputs, convolution)

    def convolve_step(self, inputs: Tensor, convolution: Convolution, cache: StateCache, slots: StateSlots) -> Tensor:
        return recurrence.convolve_step(self.launch, inputs, convolution, cache, slots)

    def scan(self, inputs: ScanInputs, spec: ScanSpec, state: Tensor) -> tuple[Tensor, Tensor]:
        return families.scan(inputs, spec, state)

    def scan_step(self, inputs: ScanInputs, spec: ScanSpec, cache: StateCache, slots: StateSlots) -> Tensor:
        return recurrence.scan_step(self.launch, inputs, spec, cache, slots)

    def grouped_product(self, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        return grouped_product.multiply(self.launch, rows, matrices, ends)

    def softmax_statistics(self, raw: Tensor, transform: LogitTransform) -> Tensor:
        return logits.statistics(self.launch, raw, transform)

    def softmax_gradient_(self, raw: Tensor, transform: LogitTransform, terms: Tensor) -> Tensor:
        return logits.gradient_(self.launch, raw, transform, terms)

    def draw(
        self, logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, floors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return draw.draw(self.launch, logits, rows, uniforms, temperature, floors)

    def adamw_step(self, tensors: AdamTensors, factors: AdamFactors) -> None:
        adamw.step(self.launch, tensors, factors)


@functools.cache
def _shared_memory(device_index: int) -> int:
    return triton.runtime.driver.active.utils.get_device_properties(device_index)["max_shared_mem"]


TRITON = TritonBackend()
