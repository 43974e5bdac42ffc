"""An OpenAI-compatible server on loopback. A request's API key tells its episode, and no other key is served."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from trainers.data.chat.messages import THINKING_KEYS
from trainers.rollout.agents.conversation import Exchange

MODEL = "policy"  # A request may name any.
MAX_REQUEST_BYTES = 2**24

Body = dict[str, Any]
Complete = Callable[[Body], Awaitable[list[Exchange]]]  # It returns one exchange for each choice.


class Refusal(Exception):
    """A request that cannot be served. The agent gets it as an error that no client retries."""

    def __init__(self, message: str, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.code = code


@dataclass
class _Answer:
    """The work on one request, which a retry of it takes over."""

    task: asyncio.Future[list[Exchange]]
    request: web.Request  # The latest that waits for it.
    is_sent: bool = False

    @property
    def is_abandoned(self) -> bool:
        return not self.is_sent and not _is_connected(self.request)


@dataclass
class _Session:
    complete: Complete
    answers: dict[bytes, list[_Answer]] = field(default_factory=dict)  # By the bodies of their requests.


class Endpoint:
    """It runs in the rank's event loop, between the steps of decoding."""

    def __init__(self) -> None:
        self.url = ""
        self._sessions: dict[str, _Session] = {}
        application = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._authorize])
        application.router.add_get("/v1/models", self._list_models)
        application.router.add_post("/v1/chat/completions", self._chat)
        application.router.add_route("*", "/{path:.*}", self._not_found)
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=4096).start()
        ((host, port),) = self._runner.addresses
        self.url = f"http://{host}:{port}/v1"

    async def close(self) -> None:
        await self._runner.cleanup()

    def open_session(self, complete: Complete) -> str:
        """Return a new API key, whose requests go to `complete`."""
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = _Session(complete)
        return key

    def close_session(self, key: str) -> None:
        for answers in self._sessions.pop(key).answers.values():
            for answer in answers:
                answer.task.cancel()

    @web.middleware
    async def _authorize(self, request: web.Request, handler: Any) -> web.StreamResponse:
        if _key_of(request) not in self._sessions:
            return _unauthorized()
        return await handler(request)

    async def _list_models(self, _: web.Request) -> web.Response:
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "hydra-trainers"}
        return web.json_response({"object": "list", "data": [model]})

    async def _not_found(self, request: web.Request) -> web.Response:
        return _error(404, f"{request.path:.80} is not served. Use /v1/chat/completions.", "unknown_url")

    async def _chat(self, request: web.Request) -> web.Response:
        content = await request.read()
        session = self._sessions.get(_key_of(request))
        if session is None:  # The episode has ended while the body was on its way.
            return _unauthorized()
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            return _error(400, "The request is no JSON object.", "invalid_request")

        answers = session.answers.setdefault(content, [])
        answer = _earlier_answer(request, answers)
        if answer is None:
            answer = _Answer(asyncio.ensure_future(session.complete(body)), request)
            answers.append(answer)
        answer.request = request
        try:
            exchanges = await asyncio.shield(answer.task)
        except Refusal as refusal:
            answer.is_sent = True
            return _error(400, str(refusal), refusal.code)

        if _is_connected(request):
            answer.is_sent = True
            for exchange in exchanges:
                exchange.is_delivered = True
        completion = _completion(exchanges, str(body.get("model", MODEL)))
        return _as_stream(completion, body) if body.get("stream") else web.json_response(completion)


def _earlier_answer(request: web.Request, answers: list[_Answer]) -> _Answer | None:
    """Return the answer of which this request is a retry. To ask again after an answer is to ask for another."""
    abandoned = [answer for answer in answers if answer.is_abandoned]
    if abandoned:
        return abandoned[0]
    is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's clients count their attempts.
    return answers[-1] if is_retry and answers else None


def _key_of(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _is_connected(request: web.Request) -> bool:
    return request.transport is not None and not request.transport.is_closing()


def _error(status: int, message: str, code: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)


def _unauthorized() -> web.Response:
    return _error(401, "This API key is that of no open episode. Use the client's own.", "invalid_api_key")


def _completion(exchanges: list[Exchange], model: str) -> Body:
    drawn = sum(exchange.drawn for exchange in exchanges)
    read = len(exchanges[0].trajectory.ids) - exchanges[0].drawn
    return {
        "id": f"chatcmpl-{exchanges[0].number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice(index, exchange) for index, exchange in enumerate(exchanges)],
        "usage": {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn},
    }


def _choice(index: int, exchange: Exchange) -> Body:
    answer = exchange.messages[-1]
    message = {"role": "assistant", "content": answer["content"]}
    for key in THINKING_KEYS:
        if key in answer:
            message["reasoning_content"] = answer[key]
    calls = []
    for number, call in enumerate(answer.get("tool_calls", ())):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        # Some templates write the id, so it must not depend on timing. Mistral's take nine characters.
        calls.append({"id": f"c{len(exchange.messages):04}{number:04}", "type": "function", "function": function})
    finish_reason = "stop"
    if calls:
        message |= {"content": answer["content"] or None, "tool_calls": calls}
        finish_reason = "tool_calls"
    if exchange.is_cut:
        finish_reason = "length"
    return {"index": index, "message": message, "finish_reason": finish_reason, "logprobs": None}


def _as_stream(completion: Body, body: Body) -> web.Response:
    """Return the whole answer as server-sent events: its messages, then why they ended, and the usage if asked."""
    common = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks = []
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if "tool_calls" in delta:
            delta["tool_calls"] = [call | {"index": number} for number, call in enumerate(delta["tool_calls"])]
        for part, reason in ((delta, None), ({}, choice["finish_reason"])):
            chunks.append(common | {"choices": [{"index": choice["index"], "delta": part, "finish_reason": reason}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append(common | {"choices": [], "usage": completion["usage"]})
    events = [*map(json.dumps, chunks), "[DONE]"]
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")
