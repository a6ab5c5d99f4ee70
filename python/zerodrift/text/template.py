"""Chat templates, in a sandbox that offers what transformers' does."""

import datetime
import json
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from zerodrift.errors import InputError
from zerodrift.terminal import notice

# A prompt that held the real date would give other weights tomorrow, and could not be resumed.
_FIXED_DATE = datetime.datetime(2025, 1, 1)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for supervised training; here it is inert."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own class attribute)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps the order of keys and escapes no HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[_GenerationTag, jinja2.ext.loopcontrols],
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _raise_exception
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"line {error.lineno} of the chat template: {error.message}") from None
        self._defaults = dict(
            special_tokens, tools=None, documents=None, add_generation_prompt=True
        )
        self._date_announced = False

    def render(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
        """The conversation's text, up to where the assistant's reply begins."""

        def strftime_now(pattern: str) -> str:
            return self._date(variables.get("today")).strftime(pattern)

        context = {**self._defaults, "strftime_now": strftime_now, **variables}
        try:
            return self._template.render(context, messages=messages)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise InputError(f"the chat template refused the prompt: {error}") from None

    def _date(self, today: object) -> datetime.datetime:
        if today is None:
            if not self._date_announced:
                self._date_announced = True
                notice(
                    f"the chat template writes today's date. It gets {_FIXED_DATE.date()}, so that "
                    "the run can be repeated; choose another with "
                    'chat_template_kwargs={"today": "YYYY-MM-DD"}.'
                )
            return _FIXED_DATE
        try:
            return datetime.datetime.fromisoformat(str(today))
        except ValueError:
            raise InputError(
                f"'today' in chat_template_kwargs must be a date such as 2025-01-31, not {today!r}"
            ) from None
