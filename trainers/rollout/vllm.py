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


@dataclass
class _Draft:
    """A response that has not ended. Each of its turns is a request of its own, on the cached prefix."""

    index: int
    sample: int
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    is_own: list[bool] = field(default_factory=list)
    turns: list[list[int]] = field(default_factory=list)

    def extend(self, ids: Sequence[int], log_probs: Sequence[float] | None) -> None:
        self.ids += ids
        self.log_probs += log_probs or [0.0] * len(ids)
        self.is_own += [log_probs is not None] * len(ids)

    def response(self, truncated: bool) -> Response:
        is_own = None if all(self.is_own) else np.array(self.is_own)
        return Response(np.array(self.ids, np.int32), np.array(self.log_probs, np.float32), truncated, is_own)


class VllmSampler:
    keeps_own_weights = True

    def __init__(self, config: Config, device: Device) -> None:
        if config.command in ("train", "evaluate") and not find_spec("vllm"):
            raise ConfigError(
                "rollout=vllm needs vLLM. Install 'vllm>=0.32', or your vendor's build of it, or use rollout=builtin."
            )
        self._config, self._device = config, device
        self._can_sleep = not device.is_cpu
        self._llm: Any = None
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def serve(self, model: WeightStream, on_progress: Callable[[], None]) -> Iterator[Generate]:
        self._device.empty_cache()
        if self._llm is None:
            with model.busy(), contextlib.redirect_stdout(sys.stderr):
                self._llm = self._start(model)
        elif self._can_sleep:
            self._llm.wake_up(tags=["weights"])
            self._push(model)
            self._device.empty_cache()  # torch still caches the weights that were pushed, where the KV cache goes.
            self._llm.wake_up(tags=["kv_cache"])
        else:
            self._push(model)
        try:
            self._llm.reset_prefix_cache()
            yield functools.partial(self._generate, on_progress)
        finally:
            # Also after a stop, since the optimizer's state returns to the device to be saved.
            if self._can_sleep:
                self._llm.sleep(level=2)  # drops the weights too, which will be stale

    def _start(self, model: WeightStream) -> Any:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        import vllm

        config, rollout = self._config, self._config.rollout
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
            **options | rollout.options,
            tensor_parallel_size=rollout.tp,
            distributed_executor_backend="external_launcher",
            load_format="dummy",
            skip_tokenizer_init=True,
            generation_config="vllm",  # and not the model's own penalties and filters
            logprobs_mode="processed_logprobs",  # the default ignores the temperature
            seed=config.seed,
        )
        self._push(model)
        return self._llm

    def _push(self, model: WeightStream) -> None:
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": model.weights()})

    def _generate(
        self,
        on_progress: Callable[[], None],
        requests: Sequence[Request],
        sampling: Sampling,
        queue: WorkQueue | None = None,
    ) -> Iterator[tuple[int, list[Response]]]:
        """The ranks of a tensor-parallel group take every step together. The first claims for all, and reports."""
        from vllm.distributed import get_tp_group

        engine, group, queue = self._llm.llm_engine, get_tp_group(), queue or WorkQueue(len(requests))
        queue.share *= self._config.rollout.tp
        room = max(1, self._config.rollout.max_sequences - sampling.samples + 1)
        drafts: dict[str, _Draft] = {}
        done: dict[int, dict[int, Response]] = {}
        while True:
            orders: Any = []
            try:
                on_progress()
                while group.is_first_rank and len(drafts) + len(orders) * sampling.samples < room:
                    if (index := queue.take(len(done) + len(orders))) is None:
                        break
                    orders.append(index)
            except Exception as error:  # a request to stop, on which the group must act as one
                orders = error
            if isinstance(orders := group.broadcast_object(orders), Exception):
                engine.abort_request(list(drafts))
                raise orders
            for index in orders:
                done[index] = {}
                drafts |= {
                    self._submit(d, requests, sampling): d for d in (_Draft(index, n) for n in range(sampling.samples))
                }
            if not drafts:
                return
            for output in (output for output in engine.step() if output.finished):
                draft = drafts.pop(output.request_id)
                reply = requests[draft.index].reply
                ask = reply and functools.partial(_ask_once, group, reply)
                if (response := _advance(draft, output.outputs[0], ask, sampling)) is None:
                    drafts[self._submit(draft, requests, sampling)] = draft
                    continue
                done[draft.index][draft.sample] = response
                if len(done[draft.index]) == sampling.samples:
                    responses = done.pop(draft.index)
                    if group.is_first_rank:
                        yield draft.index, [responses[sample] for sample in range(sampling.samples)]

    def _submit(self, draft: _Draft, requests: Sequence[Request], sampling: Sampling) -> str:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        request, name = requests[draft.index], str(next(self._numbers))
        settings = SamplingParams(
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k or 0,
            max_tokens=sampling.max_new_tokens - len(draft.ids),
            stop_token_ids=sorted(sampling.stop_ids),
            seed=int(np.random.SeedSequence([*request.key, draft.sample, len(draft.turns)]).generate_state(1)[0]),
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._llm.llm_engine.add_request(
            name, {"prompt_token_ids": [*request.prompt_ids.tolist(), *draft.ids]}, settings
        )
        return name


def _ask_once(group: Any, reply: Callable[..., list[int]], turns: Sequence[list[int]]) -> list[int]:
    """An environment may not answer alike twice, and the group's ranks must have the same tokens."""
    return group.broadcast_object(reply(turns) if group.is_first_rank else None)


def _advance(draft: _Draft, turn: Any, ask: Any, sampling: Sampling) -> Response | None:
    """Add the turn. Returns the response if that ends it."""
    ids = list(turn.token_ids)
    draft.extend(ids, [found[token].logprob for token, found in zip(ids, turn.logprobs, strict=True)])
    draft.turns.append(ids)
    has_stopped = ids[-1] in sampling.stop_ids
    if has_stopped and ask and (reply := ask(draft.turns)):
        if len(draft.ids) + len(reply) < sampling.max_new_tokens:
            draft.extend(reply, None)
            return None
        has_stopped = False
    return draft.response(truncated=not has_stopped)
