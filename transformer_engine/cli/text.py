"""The demo's training text, as UTF-8 with plain newlines, however it was saved."""

from pathlib import Path

_MOST_BYTES = 8 * 2**20
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "latin-1"


def bundled() -> bytes:
    """The language reference that ships with Python, for its ``help()``."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read(path: Path) -> bytes:
    """Reads no more than the demo can use."""
    import chardet  # here, so that the tests on a GPU need nothing but torch

    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    found = chardet.detect(raw, max_bytes=_MOST_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise ValueError(f"{path} is not text. Give --text a plain text file.")
    # The limit on size may have cut the last character in two.
    content = raw.decode(found, errors="ignore").replace("\r\n", "\n").replace("\r", "\n")
    if not content.strip():
        raise ValueError(f"{path} is empty. Give --text a file with some text, or leave it out.")
    return content.encode()
