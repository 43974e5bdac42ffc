"""An estimate of the activations of one pass on one rank. All sizes are in bytes."""

import math

from trainers.config.schema import EngineConfig
from trainers.planning.run_setup import FP32, RunSetup

KEPT_LOGITS = 2**26  # A forward pass keeps at most this many for its backward pass.
PASSES_PER_STAGE = 8  # in one round of a pipeline; each round has its own bubble


class Activations:
    """What the largest pass keeps and makes on one rank. A width is a number of values for each token."""

    def __init__(self, setup: RunSetup, engine: EngineConfig) -> None:
        self._config = setup.config
        self._shape = setup.shape
        self._engine = engine
        self._value_bytes = setup.value_bytes
        self._longest = setup.longest
        samples = _samples_on_rank(setup, engine)
        # A pack is made of one rank's whole samples. Each of cp ranks computes a part of it, and of the others' packs.
        budget = max(setup.config.train.micro_tokens * engine.cp, setup.longest)
        self._tokens = math.ceil(min(budget, samples * setup.longest) / engine.cp)
        self._most_passes = max(samples * engine.cp, engine.pp)
        hw = setup.config.hw
        self._has_triton = hw.device == "cuda" and hw.kernels != "portable"
        self._residual_width = setup.shape.hidden_size / (engine.tp if engine.sp else 1)

    @property
    def kept(self) -> float:
        """What waits for the backward pass when the last layer has run."""
        engine = self._engine
        per_layer = self._size(self._residual_width) if self._config.model.gradient_checkpointing else self._layer
        hidden = self._size(self._shape.hidden_size)
        # A round has a buffer for each message that it receives. Only a middle stage has two neighbours.
        neighbours = min(engine.pp - 1, 2)
        between_stages = neighbours * min(PASSES_PER_STAGE * engine.pp, self._most_passes) * hidden
        # The first stage holds as many micro-batches as there are stages, so a pipeline saves none of the layers'.
        return self._shape.num_layers * per_layer + between_stages + 2 * hidden

    @property
    def layer_backward(self) -> float:
        """What a layer's backward pass adds: the gradients within its MLP, and the layer if it is computed again."""
        if self._config.hw.device == "cpu":  # The heap still has the pages of the head, and of the layer before.
            return 2 * self._layer + self.around_head
        gradients = self._size(2 * self._ffn_width + 2 * self._routed_width)
        return gradients + (self._layer if self._config.model.gradient_checkpointing else 0)

    @property
    def around_head(self) -> float:
        """What the head adds, or the forward pass of the layer before it if that is more."""
        logits = min(self._tokens * self._shape.vocab_size, KEPT_LOGITS)
        if self._config.hw.device == "cpu":  # Its slices are small beside the logits that are kept.
            logit_bytes = FP32
        else:  # Two slices are live beside those that are kept, and portable kernels work on copies in fp32.
            logit_bytes = 3 * self._value_bytes + (0 if self._has_triton else 3 * FP32)
        states = self._tokens * self._shape.hidden_size * (2 * self._value_bytes + FP32)  # with their gradient
        last_mlp = self._size(3 * self._ffn_width) if self._config.model.gradient_checkpointing else 0
        return max(logits * logit_bytes + states, last_mlp)

    @property
    def peak(self) -> float:
        return self.kept + max(self.layer_backward, self.around_head)

    @property
    def _layer(self) -> float:
        """What one layer keeps for its backward pass."""
        shape = self._shape
        engine = self._engine
        query = shape.num_heads * shape.head_dim / engine.tp
        # Under cp, keys are repeated until each rank has a head of them, and the output comes back as a copy.
        key = math.lcm(shape.num_kv_heads // engine.tp, engine.cp) * shape.head_dim
        output_copy = query if engine.cp > 1 else 0
        head_norms = query + key if shape.has_head_norms else 0
        block_inputs = 2 * shape.hidden_size  # They have all tokens, under sequence parallelism too.
        # A hidden state is kept three times on its way through each of its experts.
        plain_ffn = (shape.ffn_matrices + 1) * self._ffn_width + 3 * self._routed_width
        # Attention and each norm keep a number for each head or token.
        statistics = self._tokens * FP32 * ((query + head_norms) / shape.head_dim + 2)
        if self._has_triton and shape.has_fused_blocks:
            attention = 2 * query + 2 * key + output_copy + head_norms
            ffn = plain_ffn if shape.num_experts else 3 * self._ffn_width
            return statistics + self._size(2 * self._residual_width + block_inputs + attention + ffn)

        norms = 2 * self._residual_width + head_norms  # Each keeps two copies in fp32.
        # Its tiles keep queries, keys, values and outputs for every head, and the outputs are then joined.
        attention = 4 * query * self._tile_overlap + query + output_copy
        return statistics + self._tokens * norms * 2 * FP32 + self._size(block_inputs + attention + plain_ffn)

    @property
    def _tile_overlap(self) -> float:
        """The tokens in portable attention's tiles for each of the pack's. A response's tile repeats its prompt."""
        config = self._config
        if self._has_triton or config.hw.device == "cpu" or not config.algo.needs.sampler:
            return 1
        rollout = config.rollout
        group_tokens = self._longest + (rollout.samples - 1) * rollout.max_new_tokens
        return rollout.samples * self._longest / group_tokens

    @property
    def _ffn_width(self) -> float:
        """The units that a token passes through on this rank. Tensor parallelism leaves a mixture of experts whole."""
        return self._shape.active_ffn_size / (1 if self._shape.num_experts else self._engine.tp)

    @property
    def _routed_width(self) -> float:
        """A token's hidden state, once for each of its experts. Under ep, a rank is taken to get all it sends."""
        return self._shape.experts_per_token * self._shape.hidden_size

    def _size(self, width: float) -> float:
        return self._tokens * width * self._value_bytes


def _samples_on_rank(setup: RunSetup, engine: EngineConfig) -> int:
    """Return a data-parallel rank's share of a batch."""
    config = setup.config
    samples = config.train.batch_size
    if config.algo.needs.sampler:
        samples *= config.rollout.samples
    if config.algo.needs.includes("labels"):
        samples *= 2  # A row may be a pair, which gives two.
    return math.ceil(samples * engine.tp * engine.pp / setup.devices)
