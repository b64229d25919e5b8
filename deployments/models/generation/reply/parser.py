"""Incrementally splits the text of one choice into reasoning, content and tool calls."""

import json
import secrets

from deployments.common.errors import BadRequestError
from deployments.models.generation.reply.format import MARKER_PATTERN, ReplyFormat
from deployments.schemas.generation.output import Output
from deployments.schemas.generation.tools import ToolCall

_CALL_ID_LENGTH = 9  # Mistral's templates accept only ids of nine letters and digits


class ReplyParser:
    """Locates reasoning and tool calls in streamed text, and emits each call once it is complete.

    The grammar has already enforced the calls' format.
    """

    def __init__(self, reply_format: ReplyFormat, tool_names: list[str], in_reasoning: bool) -> None:
        self._reasoning_markers = reply_format.reasoning_markers
        self._call_format = reply_format.call_format
        self._tool_names = tool_names
        self._buffer = ""  # text that is, or may be, an incomplete tool call
        self._in_reasoning = in_reasoning
        self._in_tool_calls = False
        self._has_reasoning = False
        self._has_content = False
        self._strip_newlines = False  # set from a reasoning marker until the first other character of content
        self._call_count = 0

    def parse_output(self, output: Output) -> None:
        """Move reasoning and complete tool calls from `output.text` to their own fields, in place.

        After tool calls, `finish_reason` "stop" becomes "tool_calls". Raise BadRequestError if a call was cut short.
        """
        output.reasoning, text = self._extract_reasoning(output.text)
        self._buffer += text
        output.text = "" if self._in_tool_calls else self._pop_content(output.finish_reason is not None)
        if not self._in_tool_calls:
            return
        while call := self._pop_tool_call():
            output.tool_calls.append(call)
        if output.finish_reason == "stop":
            if self._buffer != self._call_format.suffix:
                raise BadRequestError("stop: a stop string occurs inside a tool call")
            output.finish_reason = "tool_calls"

    def _extract_reasoning(self, text: str) -> tuple[str, str]:
        """Return the parts of `text` inside and outside a reasoning block, tracking the open block across calls."""
        reasoning = ""
        remainder = ""
        for part in MARKER_PATTERN.split(text):
            if part in self._reasoning_markers:
                self._in_reasoning = part == self._reasoning_markers[0]
                self._strip_newlines = True
            elif self._in_reasoning:
                reasoning += part if self._has_reasoning else part.lstrip()
                self._has_reasoning |= bool(reasoning)
            elif self._strip_newlines:
                stripped = part.lstrip("\n")
                remainder += stripped
                self._strip_newlines = not stripped
            else:
                remainder += part
        return reasoning, remainder

    def _pop_content(self, is_finished: bool) -> str:
        """Remove and return the buffered text that cannot belong to a tool call. Record whether a call has started."""
        prefix = self._call_format.prefix
        content_length = len(self._buffer)
        if self._tool_names and MARKER_PATTERN.match(prefix) and prefix[0] in self._buffer:
            content_length = self._buffer.index(prefix[0])
            self._in_tool_calls = True
        elif self._tool_names and not self._has_content:
            headers = tuple(prefix + name + self._call_format.arguments_prefix for name in self._tool_names)
            stripped = self._buffer.lstrip("\n")
            if stripped.startswith(headers):
                self._buffer = stripped
                self._in_tool_calls = True
                content_length = 0
            elif not is_finished and any(header.startswith(stripped) for header in headers):
                content_length = 0
        content = self._buffer[:content_length]
        self._buffer = self._buffer[content_length:]
        self._has_content |= bool(content)
        return MARKER_PATTERN.sub("", content)

    def _pop_tool_call(self) -> ToolCall | None:
        """Remove and return the tool call at the start of the buffer, or return None if it is incomplete."""
        prefix = self._call_format.separator if self._call_count else self._call_format.prefix
        if not prefix:
            return None
        for name in self._tool_names:
            header = prefix + name + self._call_format.arguments_prefix
            if not self._buffer.startswith(header):
                continue
            try:
                # Only the end offset is needed. `parse_int=str` avoids Python's limit on an integer's digits.
                _, end = json.JSONDecoder(parse_int=str).raw_decode(self._buffer, len(header))
            except ValueError:
                return None
            call: ToolCall = {
                "id": secrets.token_hex(_CALL_ID_LENGTH)[:_CALL_ID_LENGTH],
                "index": self._call_count,
                "type": "function",
                "function": {"name": name, "arguments": self._buffer[len(header) : end]},
            }
            self._buffer = self._buffer[end:]
            self._call_count += 1
            return call
        return None
