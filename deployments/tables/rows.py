"""The row type, and the header handling that delimited files and workbooks share."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from deployments.common.errors import SetupError

Records = Iterable[tuple[int, Sequence[Any]]]  # each record's first line number, and its cells
RequiredColumns = Sequence[Sequence[str]]  # for each required column, the names that it may have

_HEADER_SEARCH_ROWS = 50


@dataclass(slots=True)
class Row:
    path: Path
    line: int
    cells: dict[str, Any]  # by the file's own column names
    parse_error: str | None = None  # if set, `cells` may be incomplete or misaligned
    equals_header: bool = False

    def get(self, *names: str) -> Any:
        """Return the first non-blank cell among the columns `names`, or None. Raise if a name matches two columns.

        Names match regardless of letter case, and of spaces, hyphens or underscores as separators.
        """
        for name in names:
            keys = self._find_keys(name)
            if len(keys) > 1:
                raise self.create_error(f"both {keys[0]!r} and {keys[1]!r} could be the column {name}")
            if keys and not is_blank(self.cells[keys[0]]):
                return self.cells[keys[0]]
        return None

    def get_text(self, *names: str) -> str:
        """Return `get(*names)` as a string. Raise if the cell is blank, a list or an object."""
        value = self.get(*names)
        if value is None:
            raise self.create_error(f"{' or '.join(names)} is missing or empty")
        if isinstance(value, list | dict):
            raise self.create_error(f"{' or '.join(names)} is not text")
        if isinstance(value, float) and value.is_integer():
            return str(int(value))
        return str(value)

    def create_error(self, reason: str) -> SetupError:
        """Return an error whose message names this row's file and line."""
        return SetupError(f"{self.path}, line {self.line}: {reason}")

    def _find_keys(self, name: str) -> list[str]:
        if name in self.cells:
            return [name]
        return [key for key in self.cells if _normalize_name(key) == _normalize_name(name)]


class Header(NamedTuple):
    line: int
    names: list[str]


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def find_header(records: Records, required_columns: RequiredColumns) -> Header | None:
    """Return the first of the leading _HEADER_SEARCH_ROWS records that names every required column, or None."""
    for line, cells in islice(records, _HEADER_SEARCH_ROWS):
        names = ["" if cell is None else str(cell).strip() for cell in cells]
        normalized_names = set(map(_normalize_name, names))
        if all(normalized_names.intersection(map(_normalize_name, aliases)) for aliases in required_columns):
            return Header(line, names)
    return None


def create_missing_header_error(path: Path, required_columns: RequiredColumns) -> SetupError:
    expected = ", ".join(" or ".join(aliases) for aliases in required_columns)
    return SetupError(f"{path}: none of its first {_HEADER_SEARCH_ROWS} rows names all the columns {expected}")


def iter_data_rows(path: Path, records: Records, header: Header) -> Iterator[Row]:
    """Yield the rows after `header`, except empty ones."""
    header_cells = _drop_blank_cells(header.names)
    for name in header_cells:
        if header_cells.count(name) > 1:
            raise SetupError(f"{path}, line {header.line}: duplicate column {name}")
    names = [name or f"column {number}" for number, name in enumerate(header.names, 1)]
    for line, cells in records:
        if line <= header.line:
            continue
        filled_cells = _drop_blank_cells(cells)
        is_explicit_blank = len(names) == 1 and cells == [""]  # CSV writers quote a row's only cell if it is blank
        if not filled_cells and not is_explicit_blank:
            continue
        row = Row(path, line, dict(zip(names, cells, strict=False)), equals_header=filled_cells == header_cells)
        if _drop_blank_cells(cells[len(names) :]):
            row.parse_error = f"it has {len(cells)} cells under {len(names)} columns; is a separator in unquoted text?"
        yield row


@lru_cache(maxsize=4096)
def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def _drop_blank_cells(cells: Sequence[Any]) -> list[Any]:
    return [cell for cell in cells if not is_blank(cell)]
