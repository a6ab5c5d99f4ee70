"""Between an episode's messages and its token ids."""

from __future__ import annotations

from collections.abc import Sequence

from zerodrift import worker
from zerodrift.episodes.episode import Episode
from zerodrift.episodes.toolbox import Toolbox
from zerodrift.episodes.transcript import Message
from zerodrift.options import Settings
from zerodrift.terminal import notice
from zerodrift.text import Tokenizer
from zerodrift.text.turns import Turn

LONGEST_RESULTS = 1 << 20  # characters from one turn's tools; more are not even encoded


class Dialect:
    """Raises InputError if there are tools, and the model cannot call them."""

    def __init__(self, toolbox: Toolbox, tokenizer: Tokenizer, settings: Settings) -> None:
        self._tokenizer = tokenizer
        variables = {**(settings["chat_template_kwargs"] or {}), "tools": toolbox.schemas}
        self._format = tokenizer.tool_format(variables) if toolbox.schemas else None
        if self._format is not None and not self._format.shows_schemas:
            notice("the chat template does not show the tools; describe them in the prompt")
        # To come off `max_memory`: the process that runs transformers is needed for every turn.
        self.worker_bytes = worker.lasting_bytes()

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        return self._format.stop_tokens if self._format else ()

    def read(self, turns: Sequence[tuple[Episode, list[int]]]) -> list[Message]:
        """The assistant's message in each turn, whose ids have yet to be added to its episode's."""
        if self._format is None:
            texts = self._tokenizer.decode([ids for _, ids in turns])
            return [{"role": "assistant", "content": text} for text in texts]
        batch = [Turn(ids, episode.ids, episode.kind.schemas) for episode, ids in turns]
        return self._tokenizer.parse_turns(self._format, batch)

    def write(self, episode: Episode, results: Sequence[Message], room: int) -> list[int] | None:
        """None if the results do not fit."""
        assert self._format is not None
        if sum(len(result["content"]) for result in results) > LONGEST_RESULTS:
            return None
        ids = self._tokenizer.encode_tool_results(self._format, results, episode.variables)
        return ids if len(ids) <= room else None
