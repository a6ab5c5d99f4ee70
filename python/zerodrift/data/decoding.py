"""From a file's bytes to its text."""

import codecs
import gzip
import zlib
from pathlib import Path

from zerodrift.data.rows import MAX_FILE_BYTES
from zerodrift.errors import InputError

_CHUNK_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "UTF-32"),
    (codecs.BOM_UTF32_BE, "UTF-32"),
    (codecs.BOM_UTF16_LE, "UTF-16"),
    (codecs.BOM_UTF16_BE, "UTF-16"),
)


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text, with no byte-order mark and with "\\n" at the end of each line."""
    data = _read_bytes(path, max_bytes)
    if data.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a spreadsheet or a zip archive; export it as CSV UTF-8")
    encoding = _guess_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(
            f"{path}:{line}: byte 0x{data[error.start]:02X} is not valid {encoding}, and a legacy "
            "encoding cannot be told from its bytes; save the file as UTF-8"
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}:{line}: found a NUL byte; the file is damaged or is not text")
    # A Ctrl-Z is how DOS tools end a file.
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _read_bytes(path: Path, max_bytes: int) -> bytearray:
    too_large = InputError(f"{path} is over the limit of {max_bytes >> 20:,} MiB")
    data = bytearray()
    try:
        if path.stat().st_size > max_bytes:
            raise too_large
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                data += chunk
                if len(data) > max_bytes:
                    raise too_large
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}") from None
    return data


def _guess_encoding(data: bytearray) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # These formats start with ASCII, so UTF-16 without a mark shows as alternating NULs.
    if len(data) >= 4 and (data[0] == data[2] == 0) != (data[1] == data[3] == 0):
        return "UTF-16-BE" if data[0] == 0 else "UTF-16-LE"
    return "UTF-8"
