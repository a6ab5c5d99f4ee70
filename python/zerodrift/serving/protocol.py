"""The bodies of requests. A parameter that is not here is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MOST_CHOICES = 128  # of a request, over all of its prompts
MOST_ALTERNATIVES = 20

# Not implemented, but accepted at the value that asks for nothing.
_NEUTRAL = {
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_tokens", "priority"), 0),
    **dict.fromkeys(("repetition_penalty", "best_of"), 1),
    **dict.fromkeys(("echo", "store", "use_beam_search", "stream"), False),
    "logit_bias": {},
    "suffix": "",
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "service_tier": "auto",
}
# These only label a request.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "cache_salt", "request_id")
# Keywords of `apply_chat_template` itself, which a template's variables must not set.
_RESERVED = """
    self conversation messages tools chat_template add_generation_prompt continue_final_message
    tokenize padding truncation max_length return_tensors return_dict tokenizer_kwargs
    return_assistant_tokens_mask
"""

TokenId = Annotated[int, Field(ge=0, lt=1 << 30)]
TokenIds = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
Length = Annotated[int, Field(ge=1, le=1 << 24)]
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        return {
            name: value
            for name, value in given.items()
            if value is not None
            and (name in fields or (name not in _LABELS and value != _NEUTRAL.get(name)))
        }


class Sampling(_Body):
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Length | None = None
    temperature: Annotated[float, Field(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, le=1 << 30)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Annotated[list[StopString], Field(max_length=64)] = []
    stop_token_ids: Annotated[list[TokenId], Field(max_length=64)] = []
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given


class StreamOptions(_Body):
    include_usage: bool = False


class OpenAIRequest(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None


class _Open(BaseModel):
    """Its other fields go to the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)


class CalledFunction(_Open):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(_Open):
    function: CalledFunction


class Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] | None = None


class Function(_Open):
    name: str


class Tool(_Open):
    type: Literal["function"]
    function: Function


class Conversation(_Body):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    # As they came, since a template writes their keys in that order.
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        for tool in tools:
            Tool.model_validate(tool)
        return tools

    @field_validator("chat_template_kwargs")
    @classmethod
    def _are_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(given.keys() & _RESERVED.split()):
            raise ValueError(f"{reserved[0]} is no variable of a chat template")
        return given


class ChatRequest(OpenAIRequest, Conversation):
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True


class CompletionRequest(OpenAIRequest):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(min_length=1, fail_fast=True)]
        | Annotated[list[TokenIds], Field(min_length=1, fail_fast=True)]
    )
    logprobs: Alternatives | None = None
    add_special_tokens: bool = True


class GenerateSampling(Sampling):
    logprobs: Alternatives | None = None


class GenerateRequest(_Body):
    model: str | None = None
    token_ids: TokenIds
    sampling_params: GenerateSampling = GenerateSampling()
    return_token_ids: Literal[True] = True


class TokenizeRequest(Conversation):
    """Of `messages`, or else of `prompt`."""

    model: str | None = None
    messages: Annotated[list[Message], Field(fail_fast=True)] = []
    prompt: str | None = None
    add_special_tokens: bool = True
