"""Between text and token ids, as transformers goes."""

from zerodrift.text.tokenizer import Tokenizer, tokenizer_folder
from zerodrift.text.turns import ToolFormat, Turn

__all__ = ["Tokenizer", "ToolFormat", "Turn", "tokenizer_folder"]
