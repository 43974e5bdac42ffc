"""Where a row has its images: in a column of their own, or in the parts of its messages.

Afterwards, `<image>` stands in the messages' text for each part that was one, as LLaVA's rows have it anyway.
"""

import ast
import contextlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from trainers.config.errors import ConfigError
from trainers.data.row import Row, is_missing, parse_if_json

MARKER = "<image>"
COLUMNS = ("image", "images")
MEDIA_FILE = re.compile(r"^(data:|https?://)|\.(jpe?g|png|gif|webp|bmp|tiff?|mp[34]|avi|mov|wav|flac|ogg)\b", re.I)

_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")

Reference = str | bytes  # a path, a URL, or a file's content


class ImageCells(NamedTuple):
    references: list[Reference]
    columns: dict[str, Any]  # with the marker for each part
    column: str | None  # the name of the images' own column


def find_images(row: Row, has_tasks: bool) -> ImageCells:
    """Return the row's images in order. Several columns may repeat them, as a pair's sides do.

    Where rows are the tasks of an agent or an environment, `image` may name a container's and no picture.
    """
    columns = dict(row.columns)
    found: dict[str, list[Reference]] = {}
    own_column = None
    has_parts = False
    for name, cell in row.columns.items():
        if name.strip().lower() in COLUMNS:
            found[name] = _column_references(cell, row, has_tasks)
            own_column = name if found[name] else own_column
        else:
            parts: list[dict[str, Any]] = []
            columns[name] = _with_markers(cell, parts, row)
            has_parts = has_parts or bool(parts)
            found[name] = [reference for part in parts for reference in _references(part, row)]

    names = [name for name in found if found[name]]
    for name in names[1:]:
        if found[name] != found[names[0]]:
            raise ConfigError(f"{row.origin} has other images in `{name}` than in `{names[0]}`. Give them once.")
    if has_parts and not names:
        raise ConfigError(f"{row.origin} has a part of type `image`, and no image in a column `images`. Add it.")
    return ImageCells(found[names[0]] if names else [], columns, own_column)


def _column_references(cell: Any, row: Row, has_tasks: bool) -> list[Reference]:
    if isinstance(cell, str) and cell.startswith("["):  # A list in a CSV file.
        cell = parse_if_json(cell, row.origin)
    if isinstance(cell, str) and cell.startswith("["):  # The same, as pandas writes it.
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            cell = ast.literal_eval(cell)
    if has_tasks and isinstance(cell, str) and not MEDIA_FILE.search(cell) and not _is_file(row.folder, cell):
        return []
    return _references(cell, row)


def _is_file(folder: Path | None, name: str) -> bool:
    return bool(folder and name.isprintable() and len(name) < 256 and (folder / name).is_file())


def _references(value: Any, row: Row) -> list[Reference]:
    if is_missing(value) or value in ("", b""):
        return []
    if isinstance(value, str | bytes):
        return [value]
    if isinstance(value, list):
        return [reference for item in value for reference in _references(item, row)]
    if isinstance(value, dict) and value.keys() & {"type", *_SOURCE_KEYS}:
        return _references(next((value[key] for key in _SOURCE_KEYS if value.get(key)), None), row)
    raise ConfigError(f"{row.origin}: an image must be a path, a data: URL or a file's bytes, and is {value!r:.60}.")


def _with_markers(cell: Any, parts: list[dict[str, Any]], row: Row) -> Any:
    """Return a cell with the marker in place of each image part of its messages, and add those to `parts`."""
    if isinstance(cell, list):
        return [_with_markers(item, parts, row) for item in cell]
    if not (isinstance(cell, dict) and "role" in cell and isinstance(cell.get("content"), list)):
        return cell
    content = []
    for part in cell["content"]:
        if isinstance(part, dict) and part.get("type") in _PART_TYPES:
            if cell["role"] == "assistant":
                raise ConfigError(f"{row.origin} has an image in the assistant's turn. The model writes only text.")
            parts.append(part)
            part = {"type": "text", "text": MARKER}
        content.append(part)
    return cell | {"content": content}
