"""Between text and token ids, as transformers goes."""

from zerodrift.text.tokenizer import Tokenizer, tokenizer_folder

__all__ = ["Tokenizer", "tokenizer_folder"]
