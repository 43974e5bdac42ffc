"""rollout=vllm: an engine beside the trainer on each rank, which is given the weights before every rollout."""

import contextlib
import functools
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

import numpy as np

from trainers.config.errors import ConfigError
from trainers.config.schema import Config
from trainers.devices import Device
from trainers.rollout.base import Generate, Request, Response, Sampling, WeightStream, WorkQueue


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
            yield functools.partial(self._generate, on_progress)
        finally:
            # Also after a stop, since the optimizer's state returns to the device to be saved.
            if self._can_sleep:
                self._llm.sleep(level=2)  # This drops the weights too, which will be stale.

    def _start(self, model: WeightStream) -> Any:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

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

    def _generate(
        self,
        on_progress: Callable[[], None],
        requests: Sequence[Request],
        sampling: Sampling,
        queue: WorkQueue | None = None,
    ) -> Iterator[tuple[int, list[Response]]]:
        queue = queue or WorkQueue(len(requests))
        queue.share *= self._config.rollout.tp
        generation = _Generation(self._llm.llm_engine, self._request_ids, requests, sampling)
        yield from generation.run(queue, self._config.rollout.max_sequences, on_progress)


@dataclass
class _PartialResponse:
    """A response that has not ended. To vLLM, each of its turns is a request of its own, on the cached prefix."""

    request_index: int
    sample_index: int
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    is_own: list[bool] = field(default_factory=list)
    turns: list[list[int]] = field(default_factory=list)

    def add_turn(self, completion: Any) -> None:
        """Append one of vLLM's `CompletionOutput`s."""
        ids = list(completion.token_ids)
        self.turns.append(ids)
        self.ids += ids
        self.log_probs += [by_token[token].logprob for token, by_token in zip(ids, completion.logprobs, strict=True)]
        self.is_own += [True] * len(ids)

    def add_reply(self, ids: list[int]) -> None:
        self.ids += ids
        self.log_probs += [0.0] * len(ids)
        self.is_own += [False] * len(ids)

    def to_response(self, truncated: bool) -> Response:
        is_own = None if all(self.is_own) else np.array(self.is_own)
        return Response(np.array(self.ids, np.int32), np.array(self.log_probs, np.float32), truncated, is_own)


class _Generation:
    """One call of `generate`. The ranks of a tensor-parallel group take every step together, and the first decides."""

    def __init__(
        self, engine: Any, request_ids: Iterator[int], requests: Sequence[Request], sampling: Sampling
    ) -> None:
        from vllm.distributed import get_tp_group

        self._engine = engine
        self._tp_group = get_tp_group()
        self._request_ids = request_ids
        self._requests = requests
        self._sampling = sampling
        self._running: dict[str, _PartialResponse] = {}  # By the id of vLLM's request.
        self._responses: dict[int, dict[int, Response]] = {}  # By unfinished request, and then by sample.

    def run(
        self, queue: WorkQueue, max_sequences: int, on_progress: Callable[[], None]
    ) -> Iterator[tuple[int, list[Response]]]:
        """On the group's first rank, yield each request's index and responses."""
        samples = self._sampling.samples
        while True:
            for index in self._take_requests(queue, max_sequences, on_progress):
                self._responses[index] = {}
                for sample in range(samples):
                    self._submit(_PartialResponse(index, sample))
            if not self._running:
                return

            for output in self._engine.step():
                if not output.finished:
                    continue
                partial = self._running.pop(output.request_id)
                partial.add_turn(output.outputs[0])
                response = self._end_turn(partial)
                if response is None:
                    self._submit(partial)
                    continue
                responses = self._responses[partial.request_index]
                responses[partial.sample_index] = response
                if len(responses) == samples:
                    del self._responses[partial.request_index]
                    if self._tp_group.is_first_rank:
                        yield partial.request_index, [responses[sample] for sample in range(samples)]

    def _take_requests(self, queue: WorkQueue, max_sequences: int, on_progress: Callable[[], None]) -> list[int]:
        """Return as many further requests as there is room for, or raise the first rank's error, alike on all."""
        indices: list[int] = []
        message: list[int] | Exception = indices
        try:
            on_progress()
            while self._tp_group.is_first_rank and self._has_room(len(indices), max_sequences):
                index = queue.take(len(self._responses) + len(indices))
                if index is None:
                    break
                indices.append(index)
        except Exception as error:  # A request to stop, on which the group must act as one.
            message = error
        message = self._tp_group.broadcast_object(message)
        if isinstance(message, Exception):
            self._engine.abort_request(list(self._running))
            raise message
        return message

    def _has_room(self, new_requests: int, max_sequences: int) -> bool:
        """Return whether one more request fits beside the new ones. An idle engine always takes one."""
        sequences = len(self._running) + new_requests * self._sampling.samples
        return sequences == 0 or sequences + self._sampling.samples <= max_sequences

    def _submit(self, partial: _PartialResponse) -> None:
        """Have vLLM sample the response's next turn."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        request = self._requests[partial.request_index]
        sampling = self._sampling
        seeds = np.random.SeedSequence([*request.key, partial.sample_index, len(partial.turns)])
        params = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            max_tokens=sampling.max_new_tokens - len(partial.ids),
            stop_token_ids=sorted(sampling.stop_ids),
            seed=int(seeds.generate_state(1)[0]),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        request_id = str(next(self._request_ids))
        prompt = {"prompt_token_ids": request.prompt_ids.tolist() + partial.ids}
        self._engine.add_request(request_id, prompt, params)
        self._running[request_id] = partial

    def _end_turn(self, partial: _PartialResponse) -> Response | None:
        """Return the response whose turn has ended, unless an environment has a reply that fits."""
        if partial.ids[-1] not in self._sampling.stop_ids:
            return partial.to_response(truncated=True)
        reply = self._reply(partial)
        if not reply:
            return partial.to_response(truncated=False)
        if len(partial.ids) + len(reply) >= self._sampling.max_new_tokens:
            return partial.to_response(truncated=True)
        partial.add_reply(reply)
        return None

    def _reply(self, partial: _PartialResponse) -> list[int]:
        """Ask any environment on the first rank alone: it may not answer alike twice, and all need the same ids."""
        request = self._requests[partial.request_index]
        if request.reply is None:
            return []
        reply = request.reply(partial.turns) if self._tp_group.is_first_rank else None
        return self._tp_group.broadcast_object(reply)
