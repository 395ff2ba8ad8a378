"""Reading users' text files, and writing ours whole."""

import io
import json
import math
import os
import uuid
from pathlib import Path
from typing import Any

from lightyear_jax.core.errors import InputError


def decode(raw: bytes) -> str:
    """Text as editors and spreadsheets save it: UTF-8 or UTF-16 by its BOM, or UTF-8, or ANSI."""
    from charset_normalizer import from_bytes  # slow to import

    encodings = ["utf_8", "utf_16", "cp1252"]
    fits = from_bytes(raw, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False)
    return str(min(fits, key=lambda fit: fit.encoding == "cp1252", default=""))


def read_text(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Correct the path.") from None
    if not (text := decode(raw)) and len(raw) > 3:
        raise InputError(f"{path} is no text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return io.StringIO(text, newline=None).read()


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct that place.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or has a huge number. Mend it.") from None


def read_index_lists(path: Path, bound: int | None, meaning: str) -> list[list[int]]:
    """A JSON list of lists of indices below `bound`, which by default is the number of lists."""
    lists = read_json(path)
    if not (isinstance(lists, list) and lists and all(isinstance(row, list) for row in lists)):
        raise InputError(f"{path} must hold a JSON list with one list of {meaning} a client.")
    bound = len(lists) if bound is None else bound
    for client, row in enumerate(lists):
        for index in row:
            if type(index) is not int or not 0 <= index < bound:
                raise InputError(
                    f"{path}: client {client} lists {index!r}. "
                    f"Give {meaning} as whole numbers from 0 to {bound - 1}."
                )
    return lists


def write_atomically(path: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Readers see the old file or the new one, whenever the writer dies."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.touch(mode)
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def folder_of(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"The folder is {type(given).__name__}. Give its path.")
    return Path(given).expanduser()
