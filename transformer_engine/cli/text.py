"""Reads the demo's training text, as UTF-8 with plain newlines, however it was saved."""

from pathlib import Path

_MOST_BYTES = 8 * 2**20


def bundled() -> bytes:
    """Returns the language reference that ships with Python, for its ``help()``."""
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics)).encode()


def read(path: Path) -> bytes:
    """Returns a file's text as UTF-8, and reads no more of it than the demo can use."""
    try:
        import chardet
    except ImportError:
        raise OSError("--text needs chardet to read the file. Run: pip install chardet") from None
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}. Give --text a text file.") from None
    era = chardet.EncodingEra.MODERN_WEB  # what editors save today
    encoding = chardet.detect(raw, encoding_era=era, max_bytes=_MOST_BYTES)["encoding"]
    if encoding is None:
        raise ValueError(f"{path} is not text. Give --text a plain text file.")
    # The limit on size may have cut the last character in two.
    content = raw.decode(encoding, errors="ignore").replace("\r\n", "\n").replace("\r", "\n")
    if not content.strip():
        raise ValueError(f"{path} is empty. Give --text a file with some text, or leave it out.")
    return content.encode()
