"""Reads the prompts of an input file."""

import json
from collections.abc import Iterator
from pathlib import Path

from deployments.common.errors import BadRequestError, SetupError
from deployments.schemas.verification.messages import Prompt
from deployments.tables.reading import iter_rows
from deployments.tables.rows import RequiredColumns, Row

_WHOLE_PROMPT_COLUMNS = ["inputs", "prompt", "messages"]


def list_required_columns(fields: list[str], *more_columns: str | None) -> RequiredColumns:
    """Return the accepted names of each required column: `fields` or else a whole prompt, then `more_columns`."""
    prompt_columns = [[field] for field in fields] or [_WHOLE_PROMPT_COLUMNS]
    return prompt_columns + [[column] for column in more_columns if column]


def iter_prompts(path: Path, fields: list[str], *more_columns: str | None) -> Iterator[tuple[Row, Prompt | SetupError]]:
    """Yield each row with its prompt, or with the error that makes the row unusable."""
    for row in iter_rows(path, list_required_columns(fields, *more_columns)):
        prompt: Prompt | SetupError
        try:
            prompt = _parse_prompt(row, fields)
        except SetupError as error:
            prompt = error
        yield row, prompt


def _parse_prompt(row: Row, fields: list[str]) -> Prompt:
    if row.parse_error:
        raise row.create_error(row.parse_error)
    try:
        if fields:
            return Prompt.parse_request({"fields": {field: row.get_text(field) for field in fields}})
        messages = row.get("messages")
        if messages is None:
            return Prompt.parse_request({"inputs": row.get_text("inputs", "prompt")})
        return Prompt.parse_request({"messages": json.loads(messages) if isinstance(messages, str) else messages})
    except (BadRequestError, ValueError, RecursionError) as error:
        raise row.create_error(str(error)) from None
