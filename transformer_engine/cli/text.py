"""The demo's training text, as UTF-8 with plain newlines, however it was saved."""

import codecs
from pathlib import Path

_MOST_BYTES = 8 * 2**20
_MARKS = {  # UTF-32's come first, since one begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def bundled() -> bytes:
    """The language reference that ships with Python, for its ``help()``."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read(path: Path) -> bytes:
    """Reads no more than the demo can use."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    content = _decode(raw).replace("\r\n", "\n").replace("\r", "\n")
    if not content.strip():
        raise ValueError(f"{path} is empty. Give --text a file with some text, or leave it out.")
    if "\0" in content:
        raise ValueError(f"{path} is not text. Give --text a plain text file.")
    return content.encode()


def _decode(raw: bytes) -> str:
    marked = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), None)
    if marked is None and 4 * raw.count(0) > len(raw):  # UTF-16 with no mark
        marked = "utf-16-le" if raw[1::2].count(0) > raw[::2].count(0) else "utf-16-be"
    for encoding in (marked or "utf-8-sig", "cp1252"):
        try:  # a character that the size limit cut in two is left out
            return codecs.getincrementaldecoder(encoding)().decode(raw, len(raw) < _MOST_BYTES)
        except UnicodeDecodeError:
            continue
    return raw.decode("latin-1")
