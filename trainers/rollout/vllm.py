"""rollout=vllm: an engine beside the trainer on each rank, which is given the weights before every rollout."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.distributed.peers import Stop
from trainers.rollout.base import Demand, EpisodeId, Generate, Response, Sampling, Turn, WeightStream
from trainers.rollout.decoders import TurnSampler


class VllmSampler:
    """A `Sampler` that runs vLLM in the rank's own process. On an accelerator it sleeps between rollouts."""

    keeps_own_weights = True

    def __init__(self, config: Config, device: Device) -> None:
        if config.command in ("train", "evaluate") and not find_spec("vllm"):
            raise ConfigError(
                "rollout=vllm needs vLLM. Install 'vllm>=0.32', or your vendor's build of it, or use rollout=builtin."
            )
        self._config = config
        self._device = device
        self._can_sleep = not device.is_cpu
        self._llm: Any = None
        self._request_ids = itertools.count()

    @contextlib.contextmanager
    def serve(self, model: WeightStream, on_progress: Callable[[], None]) -> Iterator[Generate]:
        self._device.empty_cache()
        if self._llm is None:
            with model.busy(), contextlib.redirect_stdout(sys.stderr):
                self._llm = self._start(model)
        elif self._can_sleep:
            self._llm.wake_up(tags=["weights"])
            self._load_weights(model)
            self._device.empty_cache()  # torch still caches what was loaded, where the KV cache goes.
            self._llm.wake_up(tags=["kv_cache"])
        else:
            self._load_weights(model)
        try:
            self._llm.reset_prefix_cache()
            yield TurnSampler(functools.partial(self._open_decoder, on_progress))
        finally:
            # Also after a stop, since the optimizer's state returns to the device to be saved.
            if self._can_sleep:
                self._llm.sleep(level=2)  # This drops the weights too, which will be stale.

    def _start(self, model: WeightStream) -> Any:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm
        from vllm.platforms import current_platform

        if not current_platform.device_type:
            raise ConfigError(
                "This build of vLLM finds no device that it serves; PyPI's needs an NVIDIA GPU. Install the build for "
                "your hardware, or use rollout=builtin."
            )
        config = self._config
        rollout = config.rollout
        options = {
            "dtype": self._device.dtype_for(config.train.precision),
            "max_model_len": model.longest,
            "max_num_seqs": rollout.max_sequences,
            "gpu_memory_utilization": rollout.memory_share,
            "enable_sleep_mode": self._can_sleep,
            "enable_prefix_caching": True,
            "trust_remote_code": config.model.trust_remote_code,
            # vLLM does not refresh what it has derived from a tied head, so it gets one of its own.
            "hf_overrides": {**model.overrides, "tie_word_embeddings": False},
        }
        self._llm = vllm.LLM(
            str(model.folder),
            **(options | rollout.options),
            tensor_parallel_size=rollout.tp,
            distributed_executor_backend="external_launcher",
            load_format="dummy",
            skip_tokenizer_init=True,
            generation_config="vllm",  # The model's own may have penalties and filters.
            logprobs_mode="processed_logprobs",  # The default ignores the temperature.
            seed=config.seed,
        )
        self._load_weights(model)
        return self._llm

    def _load_weights(self, model: WeightStream) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": model.weights()})

    @contextlib.contextmanager
    def _open_decoder(self, on_progress: Callable[[], None], sampling: Sampling, _: Demand) -> Iterator["_Decoder"]:
        engine = self._llm.llm_engine
        decoder = _Decoder(engine, self._request_ids, sampling, self._config.rollout.max_sequences, on_progress)
        with decoder.as_one_group():
            yield decoder


class _Decoder:
    """A `Decoder` to which each turn is a request of its own. vLLM's prefix cache has the episode's earlier turns.

    The ranks of a tensor-parallel group take every step together. Only the first has episodes, and the others follow.
    """

    def __init__(
        self,
        engine: Any,
        request_ids: Iterator[int],
        sampling: Sampling,
        max_sequences: int,
        on_progress: Callable[[], None],
    ) -> None:
        from vllm.distributed import get_tp_group

        self._engine = engine
        self._tp_group = get_tp_group()
        self._request_ids = request_ids
        self._sampling = sampling
        self._max_sequences = max_sequences
        self._on_progress = on_progress
        self._added: list[Turn] = []  # The group has not heard of these yet.
        self._running: dict[str, Turn] = {}  # By the id of vLLM's request.
        self.ranks = self._tp_group.world_size if self._tp_group.is_first_rank else 0

    @contextlib.contextmanager
    def as_one_group(self) -> Iterator[None]:
        """The first rank steps within the block. The others follow it until it leaves, and find the block empty."""
        if not self.ranks:
            self._follow()
            self._abort()
            yield
            return
        try:
            yield
        finally:  # Also after a request to stop, which all ranks then agree on.
            self._tp_group.broadcast_object(None)
            self._abort()

    @property
    def is_idle(self) -> bool:
        return not (self._added or self._running)

    def has_room(self) -> bool:
        return self.is_idle or len(self._added) + len(self._running) + self._sampling.samples <= self._max_sequences

    def add(self, turn: Turn) -> None:
        self._added.append(turn)

    def step(self) -> list[tuple[Turn, Response]]:
        self._on_progress()
        added, self._added = self._added, []
        self._tp_group.broadcast_object(added)
        return self._step(added)

    def release(self, episode: EpisodeId) -> None:
        """vLLM evicts from its prefix cache as it needs room."""

    def _follow(self) -> None:
        for added in iter(self._tp_group.broadcast_object, None):
            with contextlib.suppress(Stop):  # The first rank decides when the group stops.
                self._on_progress()
            self._step(added)

    def _abort(self) -> None:
        if self._running:
            self._engine.abort_request(list(self._running))
            self._running = {}

    def _step(self, added: list[Turn]) -> list[tuple[Turn, Response]]:
        for turn in added:
            self._submit(turn)
        if not self._running:
            return []
        outputs = [output for output in self._engine.step() if output.finished]
        return [(self._running.pop(output.request_id), self._response(output.outputs[0])) for output in outputs]

    def _submit(self, turn: Turn) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = self._sampling
        seeds = np.random.SeedSequence([*turn.key, turn.offset])
        params = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            max_tokens=turn.max_tokens,
            stop_token_ids=sorted(sampling.stop_ids),
            seed=int(seeds.generate_state(1)[0]),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        request_id = str(next(self._request_ids))
        self._engine.add_request(request_id, {"prompt_token_ids": turn.context.tolist()}, params)
        self._running[request_id] = turn

    def _response(self, completion: Any) -> Response:
        """Read one of vLLM's `CompletionOutput`s."""
        ids = list(completion.token_ids)
        log_probs = [by_token[token].logprob for token, by_token in zip(ids, completion.logprobs, strict=True)]
        truncated = ids[-1] not in self._sampling.stop_ids
        return Response(np.array(ids, np.int32), np.array(log_probs, np.float32), truncated)
