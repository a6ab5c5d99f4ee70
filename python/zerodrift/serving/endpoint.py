"""A served policy: what its routes have in common."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from zerodrift import _engine
from zerodrift.errors import InputError, RunError
from zerodrift.options import Settings
from zerodrift.serving.choice import Choice, Style
from zerodrift.serving.history import History, Prompt
from zerodrift.serving.prompts import Prompts, too_long
from zerodrift.serving.protocol import MOST_CHOICES, OpenAIRequest, Sampling
from zerodrift.serving.refusal import Refusal
from zerodrift.serving.sampler import Output, Sampler
from zerodrift.terminal import notice

T = TypeVar("T")

MOST_LOGPROBS = 1 << 20  # entries in a reply, with their alternatives
_DISTRIBUTION = ("temperature", "top_p", "top_k", "min_p", "ignore_eos")


@dataclass
class Ask:
    """A request, in the terms that all routes share."""

    sampling: Sampling
    prompts: Sequence[Prompt]
    # Of the reply, or of each of its chunks, besides those that all routes have.
    fields: dict[str, Any]
    # Makes one entry of `choices`.
    write: Callable[[Choice, Prompt], Awaitable[dict[str, Any]]]
    eos_token_ids: Sequence[int]
    default_tokens: int | None = None  # if not as many as there is room for
    alternatives: int | None = None  # None if no log-probs are wanted
    names_ids: bool | None = None


class Endpoint:
    def __init__(
        self,
        name: str,
        policy: _engine.Policy,
        prompts: Prompts,
        settings: Settings,
        *,
        names_ids: bool = False,
    ) -> None:
        self.name = name
        self.policy = policy
        self.prompts = prompts
        self.sampler = Sampler(policy)
        self.max_model_len = self.sampler.client.max_model_len
        self.text_thread = ThreadPoolExecutor(1, "zerodrift-text")
        self._settings = settings
        self._names_ids = names_ids
        self._noticed: set[str] = set()

    async def on_text_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.text_thread, work)

    def history(self, http: Request, model: str | None) -> History | None:
        """The request's episode. A harness may call the model whatever it likes."""
        episode: History | None = http.state.episode
        if episode is None and model not in (None, "", self.name):
            message = f"the model {model!r} is not served here; {self.name!r} is"
            raise Refusal(message, "model", status=404, code="model_not_found")
        return episode

    def notice_once(self, topic: str, text: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            notice(text)

    async def answer(self, http: Request, ask: Ask) -> Response:
        request, episode = ask.sampling, http.state.episode
        count = len(ask.prompts) * request.n
        if count > MOST_CHOICES:
            raise Refusal(f"{count} choices were asked for, but the most is {MOST_CHOICES}", "n")
        options = self._options(ask, count, in_episode=episode is not None)
        stops = [*self._settings["stop_strings"], *request.stop]
        vocabulary = self.prompts.vocabulary
        if stops:
            self.prompts.model.require_tokenizer()
        names_special = any(text in stop for stop in stops for text in vocabulary.special.values())
        skips = request.skip_special_tokens and not names_special
        streams = isinstance(request, OpenAIRequest) and request.stream
        job, outputs = self.sampler.submit(
            http.state.cleanup,
            count,
            prompts=[prompt.ids for prompt in ask.prompts],
            options=options,
            stop_tokens=request.stop_token_ids,
            stop_strings=stops,
            spellings=vocabulary.without_special if skips else vocabulary.with_special,
            alternatives=ask.alternatives or 0,
            streams=streams and episode is None,
            episode=episode and episode.episode,
        )
        style = Style(
            stops,
            keeps_stop=request.include_stop_str_in_output,
            skips_special=request.skip_special_tokens,
            begins_text=ask.prompts[0].messages is not None,
            names_ids=self._names_ids if ask.names_ids is None else ask.names_ids,
            unfiltered=options["temperature"] == 0,
        )
        head = {"id": uuid.uuid4().hex, "created": int(time.time()), "model": self.name}
        head |= {} if episode else {"seed": options["seed"]}
        choices = [Choice(index, vocabulary, style) for index in range(count)]
        reply = _Reply(ask, head, choices)
        kind = "text/event-stream" if streams else "application/json"
        if not streams:
            body = _dumps(await reply.whole(outputs))
        elif episode is None:
            return StreamingResponse(_ending_in_errors(reply.events(outputs)), media_type=kind)
        else:  # It comes whole. How far a harness has read by some moment must decide nothing.
            body = "".join([event async for event in reply.events(outputs)])
        if episode is not None:
            if episode.ended:
                raise Refusal("the episode ended before this reply did", status=404)
            self.sampler.client.accept(job)
            for choice in choices:
                episode.remember(ask.prompts[choice.index // request.n], choice, request.seed)
        return Response(body, media_type=kind)

    def _options(self, ask: Ask, count: int, *, in_episode: bool) -> dict[str, Any]:
        request, model = ask.sampling, self.prompts.model
        options = {name: self._settings[name] for name in _DISTRIBUTION}
        for name, value in request.model_dump(include={*_DISTRIBUTION}, exclude_none=True).items():
            value = max(value, 0) if name == "top_k" else value
            if in_episode and value != (options[name] or 0):
                raise Refusal(
                    f"{name} is {value}, but the run samples with {options[name] or 0}; leave it "
                    "out, or set it in the run's options",
                    name,
                )
            options[name] = value
        model.check_ids(request.stop_token_ids, "stop_token_ids")
        seed = request.seed
        if seed is None:
            seed = 0 if in_episode else secrets.randbits(53)
        return options | {
            "seed": seed % (1 << 63),
            "num_generations": request.n,
            "max_completion_length": self._reply_length(ask, count, in_episode=in_episode),
            "valid_vocab_size": model.options.get("valid_vocab_size"),
            "eos_token_ids": list(ask.eos_token_ids),
        }

    def _reply_length(self, ask: Ask, count: int, *, in_episode: bool) -> int:
        longest, asked = max(len(prompt.ids) for prompt in ask.prompts), ask.sampling.max_tokens
        room, entries = self.max_model_len - longest, count * (1 + (ask.alternatives or 0))
        most = room if ask.alternatives is None else min(room, MOST_LOGPROBS // entries)
        if in_episode:  # The context never shortens a reply, so max_model_len changes no token.
            limit = self._settings["max_completion_length"]
            if (asked or 0) > limit:
                text = f"the agent asks for {asked} tokens, and gets max_completion_length, {limit}"
                self.notice_once("max_tokens", text)
            asked = min(asked or limit, limit)
        default = self._settings.values.get("max_completion_length", ask.default_tokens)
        length = asked or max(1, min(default or most, most))
        if length > room:
            raise too_long(
                f"a prompt of {longest} tokens and a reply of up to {length} pass this model's "
                f"maximum context length, which max_model_len sets to {self.max_model_len}"
            )
        if length > most:
            raise Refusal(f"a reply may hold at most {MOST_LOGPROBS:,} log-probs", "max_tokens")
        return int(length)


class _Reply:
    def __init__(self, ask: Ask, head: dict[str, Any], choices: list[Choice]) -> None:
        self._ask = ask
        self._head = head | ask.fields
        self._choices = choices
        request = ask.sampling
        wants_ids = not isinstance(request, OpenAIRequest) or request.return_token_ids
        self._opening = {}
        if wants_ids and len(ask.prompts) == 1:
            self._opening = {"prompt_token_ids": ask.prompts[0].ids}

    async def whole(self, outputs: AsyncIterator[Output]) -> dict[str, Any]:
        entries = sorted(
            [await self._entry(one) async for one in outputs], key=lambda e: e["index"]
        )
        return self._head | self._opening | {"choices": entries, "usage": self._usage()}

    async def events(self, outputs: AsyncIterator[Output]) -> AsyncIterator[str]:
        request, opening = self._ask.sampling, self._opening
        assert isinstance(request, OpenAIRequest)
        async for output in outputs:
            entry = await self._entry(output)
            yield _event(self._head | opening | {"choices": [entry]})
            opening = {}
        if request.stream_options.include_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield "data: [DONE]\n\n"

    async def _entry(self, output: Output) -> dict[str, Any]:
        self._head["policy_version"] = output.version
        choice, request = self._choices[output.choice], self._ask.sampling
        choice.add(output)
        stop = choice.stop_reason
        return {
            "index": choice.index,
            "finish_reason": choice.finish_reason,
            "stop_reason": stop
            if isinstance(stop, str) or stop in request.stop_token_ids
            else None,
            **await self._ask.write(choice, self._ask.prompts[choice.index // request.n]),
        }

    def _usage(self) -> dict[str, int]:
        given = sum(len(prompt.ids) for prompt in self._ask.prompts)
        sampled = sum(len(choice.ids) for choice in self._choices)
        return {
            "prompt_tokens": given,
            "completion_tokens": sampled,
            "total_tokens": given + sampled,
        }


async def _ending_in_errors(events: AsyncIterator[str]) -> AsyncIterator[str]:
    """Once a stream has begun, its status can no longer say that it failed."""
    try:
        async for event in events:
            yield event
    except (Refusal, InputError, RunError) as error:
        yield _event(Refusal(str(error), status=500).body())


def _dumps(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _event(value: Any) -> str:
    return f"data: {_dumps(value)}\n\n"
