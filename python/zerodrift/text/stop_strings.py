"""What the engine needs, to match `stop_strings` without a tokenizer."""

from collections.abc import Sequence

from zerodrift.errors import InputError
from zerodrift.text.tokenizer import Tokenizer


def token_texts(stop_strings: Sequence[str], tokenizer: Tokenizer) -> dict[str, str]:
    """The tokens that can be part of a stop string, each with its bytes in hexadecimal."""
    spellings = tokenizer.spellings()
    texts: dict[str, str] = {}
    for text in stop_strings:
        if not (stop := text.encode(errors="replace")):
            raise InputError("stop_strings holds an empty text")
        heads = tuple(stop[:length] for length in range(1, len(stop)))
        tails = tuple(stop[start:] for start in range(1, len(stop)))
        own = {
            str(token): spelled.hex()
            for token, spelled in enumerate(spellings)
            if stop in spelled
            or spelled in stop
            or spelled.endswith(heads)
            or spelled.startswith(tails)
        }
        if not set(stop) <= set(bytes.fromhex("".join(own.values()))):
            raise InputError(f"stop_strings holds {text!r}, which the model's tokens cannot spell")
        texts |= own
    return texts
