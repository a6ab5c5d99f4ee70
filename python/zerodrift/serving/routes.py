"""The routes, and the shapes of their replies."""

import json
import traceback
import uuid
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from zerodrift.errors import InputError, RunError
from zerodrift.serving.choice import Choice
from zerodrift.serving.endpoint import Ask, Endpoint
from zerodrift.serving.history import Prompt
from zerodrift.serving.protocol import (
    MOST_CHOICES,
    ChatRequest,
    CompletionRequest,
    GenerateRequest,
    TokenizeRequest,
)
from zerodrift.serving.refusal import Refusal
from zerodrift.terminal import notice
from zerodrift.text.turns import Message

_COMPLETION_TOKENS = 16  # OpenAI's default

_router = APIRouter()


def make_app(endpoint: Endpoint) -> FastAPI:
    # The pages of documentation would load scripts from another host.
    app = FastAPI(title="zerodrift", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.endpoint = endpoint
    app.include_router(_router)
    for kind in (Refusal, InputError, RunError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _refuse)
    return app


def _endpoint(http: Request) -> Endpoint:
    endpoint: Endpoint = http.app.state.endpoint
    return endpoint


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        # Of a union's alternatives, the one that came furthest says most.
        fault = max(error.errors()[:8], key=lambda one: len(one["loc"]))
        parts = [str(part) for part in fault["loc"][1:]]
        name = ".".join(p for p in parts if "[" not in p and p != "str") or "the body"
        unknown = fault["type"] == "extra_forbidden"
        text = f"{name} is not supported" if unknown else f"{name}: {fault['msg']}"
        error = Refusal(text, name, code="unsupported_parameter" if unknown else None)
    elif isinstance(error, HTTPException):
        error = Refusal(
            f"{http.method} {http.scope['path']}: {error.detail}", status=error.status_code
        )
    elif isinstance(error, InputError):
        error = Refusal(str(error))
    elif not isinstance(error, Refusal):
        notice(f"a request failed: {''.join(traceback.format_exception(error)).strip()}")
        error = Refusal(str(error), status=500)
    if http.state.episode is not None:  # A harness may swallow it.
        topic = error.param or str(error.status)
        _endpoint(http).notice_once(f"refused {topic}", f"an agent's request was refused: {error}")
    return error.response()


@_router.get("/health")
async def health(http: Request) -> dict[str, Any]:
    endpoint = _endpoint(http)
    return {"policy_version": endpoint.policy.version, "choices": endpoint.sampler.client.choices()}


@_router.get("/v1/models")
async def models(http: Request) -> dict[str, Any]:
    endpoint = _endpoint(http)
    card = {"id": endpoint.name, "object": "model", "created": 0, "owned_by": "zerodrift"}
    card["max_model_len"] = endpoint.max_model_len
    return {"object": "list", "data": [card], "policy_version": endpoint.policy.version}


@_router.post("/tokenize")
async def tokenize(request: TokenizeRequest, http: Request) -> dict[str, Any]:
    endpoint = _endpoint(http)
    history, prompts = endpoint.history(http, request.model), endpoint.prompts
    if bool(request.messages) == (request.prompt is not None):
        raise Refusal("give either prompt or messages", "prompt")
    prompt = await endpoint.on_text_thread(
        lambda: (
            prompts.chat(request, history)
            if request.prompt is None
            else prompts.text(request.prompt, request.add_special_tokens, history)
        )
    )
    return {
        "count": len(prompt.ids),
        "tokens": prompt.ids,
        "max_model_len": endpoint.max_model_len,
        "policy_version": endpoint.policy.version,
    }


@_router.post("/v1/chat/completions")
async def chat(request: ChatRequest, http: Request) -> Response:
    endpoint = _endpoint(http)
    history, prompts = endpoint.history(http, request.model), endpoint.prompts
    if request.top_logprobs and not request.logprobs:
        raise Refusal("top_logprobs needs logprobs to be true", "top_logprobs")
    if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
        raise Refusal("max_tokens and max_completion_tokens differ; give one", "max_tokens")
    request.max_tokens = request.max_tokens or request.max_completion_tokens
    # Many harnesses set it on every tool, so it is not refused.
    if any(tool["function"].get("strict") for tool in request.tools):
        endpoint.notice_once("strict", "a tool is marked strict, but no schema constrains sampling")
    parses = bool(request.tools) and request.tool_choice == "auto"

    def prepare() -> tuple[Prompt, list[int]]:
        prompt = prompts.chat(request, history, request.seed)
        more = prompts.tool_format.stop_tokens if request.tools else ()
        return prompt, [*prompts.chat_stops, *more]

    async def write(choice: Choice, prompt: Prompt) -> dict[str, Any]:
        entry: dict[str, Any] = {"logprobs": choice.chat_logprobs() if request.logprobs else None}
        entry |= {"token_ids": choice.new_ids} if request.return_token_ids else {}
        # With tools, what is a call and what is text is known only at the end.
        shown: Message = {"content": "" if parses else choice.new_text}
        if parses and choice.finish_reason:
            message = await endpoint.on_text_thread(lambda: prompts.parse(prompt, choice))
            choice.message = message
            if not request.parallel_tool_calls:
                del message.get("tool_calls", [])[1:]
            shown = _as_openai(message, request.stream)
            if "tool_calls" in shown and choice.finish_reason == "stop":
                entry["finish_reason"] = "tool_calls"
        shown = ({"role": "assistant"} if choice.is_new else {}) | shown
        return entry | {"delta" if request.stream else "message": shown}

    prompt, stops = await endpoint.on_text_thread(prepare)
    fields = {"object": "chat.completion.chunk" if request.stream else "chat.completion"}
    ask = Ask(request, [prompt], fields, write, stops, names_ids=request.return_tokens_as_token_ids)
    ask.alternatives = request.top_logprobs if request.logprobs else None
    return await endpoint.answer(http, ask)


def _as_openai(message: Message, streams: bool) -> Message:
    shown = {name: value for name, value in message.items() if name not in ("role", "tool_calls")}
    for index, call in enumerate(message.get("tool_calls", ())):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        written = call | {"function": {"name": call["function"]["name"], "arguments": arguments}}
        shown.setdefault("tool_calls", []).append(written | ({"index": index} if streams else {}))
        shown["content"] = shown["content"] or None
    return shown


@_router.post("/v1/completions")
async def completions(request: CompletionRequest, http: Request) -> Response:
    endpoint = _endpoint(http)
    history, given = endpoint.history(http, request.model), request.prompt
    listed: list[Any] = [given] if isinstance(given, str) or isinstance(given[0], int) else given
    if len(listed) > MOST_CHOICES:
        raise Refusal(f"{len(listed)} prompts were given, but the most is {MOST_CHOICES}", "prompt")

    def encode(one: str | list[int]) -> Prompt:
        if isinstance(one, str):
            return endpoint.prompts.text(one, request.add_special_tokens, history, request.seed)
        return Prompt(one)

    async def write(choice: Choice, prompt: Prompt) -> dict[str, Any]:
        logprobs = None if request.logprobs is None else choice.completion_logprobs()
        entry: dict[str, Any] = {"text": choice.new_text, "logprobs": logprobs}
        if request.return_token_ids:
            entry["token_ids"] = choice.new_ids
            entry |= {"prompt_token_ids": prompt.ids} if choice.is_new else {}
        return entry

    prompts = await endpoint.on_text_thread(lambda: list(map(encode, listed)))
    ask = Ask(request, prompts, {"object": "text_completion"}, write, _plain_stops(endpoint))
    ask.default_tokens, ask.alternatives = _COMPLETION_TOKENS, request.logprobs
    ask.names_ids = request.return_tokens_as_token_ids
    return await endpoint.answer(http, ask)


@_router.post("/inference/v1/generate")
async def generate(request: GenerateRequest, http: Request) -> Response:
    endpoint, sampling = _endpoint(http), request.sampling_params
    endpoint.history(http, request.model)

    async def write(choice: Choice, prompt: Prompt) -> dict[str, Any]:
        logprobs = None if sampling.logprobs is None else choice.chat_logprobs()
        return {"token_ids": choice.ids, "logprobs": logprobs}

    fields = {"request_id": uuid.uuid4().hex}
    ask = Ask(sampling, [Prompt(request.token_ids)], fields, write, _plain_stops(endpoint))
    ask.alternatives, ask.names_ids = sampling.logprobs, True
    return await endpoint.answer(http, ask)


def _plain_stops(endpoint: Endpoint) -> list[int]:
    return list(endpoint.prompts.model.options.get("eos_token_ids", ()))
