"""Detects how a checkpoint formats reasoning and tool calls, by rendering examples with its chat template.

In these strings each control token is replaced by a marker: one lone surrogate, which decoded text cannot contain.
"""

import re
from os.path import commonprefix
from typing import Any, NamedTuple

from deployments.common.errors import BadRequestError
from deployments.engine.tokenizer import THINKING_TAGS, TextTokenizer

MARKER_PATTERN = re.compile("([\ud800-\udfff])")
_FIRST_SURROGATE = 0xD800
_CONTENT_PLACEHOLDER = "\0"

_PROBE_NAME = "probe_tool"
_PROBE_DESCRIPTION = "Probes the template."
_PROBE_PARAMETERS = {
    "type": "object",
    "properties": {"key": {"type": "string", "description": "A key."}},
    "required": ["key"],
}
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE_NAME, "description": _PROBE_DESCRIPTION, "parameters": _PROBE_PARAMETERS},
}
_PROBE_CALL = {"type": "function", "function": {"name": _PROBE_NAME, "arguments": {"key": "value"}}}
_PROBE_ARGUMENTS_PATTERN = r'\{\s*"key":\s*"value"\s*\}'
_SHORT_CALL_ID = "a1b2c3d4e"
_LONG_CALL_ID = "call_0123456789abcdefghijklmn"  # OpenAI's format, which Mistral's templates reject


class ToolCallFormat(NamedTuple):
    """The text around the function names and the JSON arguments of a reply's tool calls."""

    prefix: str  # before the first name
    arguments_prefix: str  # between a name and its arguments
    separator: str | None  # between one call's arguments and the next name; None without parallel tool calls
    suffix: str  # after the last arguments


# For a template that does not support tools.
_FALLBACK_CALL_FORMAT = ToolCallFormat('{"name": "', '", "arguments": ', None, "}")


class ReplyFormat:
    def __init__(self, tokenizer: TextTokenizer, stop_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_ids = stop_ids
        self._markers: dict[int, str] = {}
        # Each of these two lists is [start, end], or empty if the model has no reasoning tokens.
        self.reasoning_token_ids = _find_reasoning_token_ids(tokenizer)
        self.reasoning_markers = [self._assign_marker(token_id) for token_id in self.reasoning_token_ids]
        detected_format = self._detect_call_format()
        self.template_supports_tools = detected_format is not None
        self.call_format = detected_format or _FALLBACK_CALL_FORMAT
        self.requires_short_call_ids = self.template_supports_tools and not self._render_calls(1, _LONG_CALL_ID)
        self.token_ids_by_marker = {marker: token_id for token_id, marker in self._markers.items()}

    def get_markers(self, include_tool_calls: bool) -> dict[int, str]:
        """Return, by token id, the placeholder character of each control token that delimits reasoning or calls.

        The detokenizer emits these characters, and `ReplyParser` splits the text at them.
        """
        delimiters = "".join(self.reasoning_markers)
        if include_tool_calls:
            delimiters += "".join(filter(None, self.call_format))
        return {token_id: marker for token_id, marker in self._markers.items() if marker in delimiters}

    def ends_in_reasoning(self, prompt_ids: list[int]) -> bool:
        """Return whether the prompt ends inside a reasoning block, which some chat templates open."""
        for token_id in reversed(prompt_ids):
            if token_id in self.reasoning_token_ids:
                return token_id == self.reasoning_token_ids[0]
            if token_id in self._stop_ids:
                break
        return False

    def _assign_marker(self, token_id: int) -> str:
        """Return the placeholder character (a lone surrogate) of a control token, allocating one on first use."""
        return self._markers.setdefault(token_id, chr(_FIRST_SURROGATE + len(self._markers)))

    def _detect_call_format(self) -> ToolCallFormat | None:
        """Return the chat template's tool call format, or None if it renders no call with JSON arguments."""
        call_pattern = f"{_PROBE_NAME}(.+?){_PROBE_ARGUMENTS_PATTERN}"
        single_match = re.fullmatch(f"(.+?){call_pattern}(.*)", self._render_calls(1), re.DOTALL)
        if single_match is None:
            return None
        prefix, arguments_prefix, suffix = single_match.groups()
        parallel_match = re.search(f"{_PROBE_ARGUMENTS_PATTERN}(.+?){call_pattern}", self._render_calls(2), re.DOTALL)
        separator = parallel_match[1] if parallel_match else None
        return ToolCallFormat(prefix, arguments_prefix, separator, suffix)

    def _render_calls(self, call_count: int, call_id: str = _SHORT_CALL_ID) -> str:
        """Return the text of a reply with `call_count` sample tool calls, or "" if the template cannot render one."""

        def render_conversation(**assistant_fields: Any) -> str:
            messages = [{"role": "user", "content": "a"}, {"role": "assistant", **assistant_fields}]
            text = self._tokenizer.apply_chat_template(messages, tools=[_PROBE_TOOL], add_generation_prompt=False)
            return self._tokenizer.replace_control_tokens(text, self._assign_marker)

        try:
            # The text before a placeholder reply is the prompt, which is removed from `conversation` below.
            prompt = render_conversation(content=_CONTENT_PLACEHOLDER).partition(_CONTENT_PLACEHOLDER)[0]
            conversation = render_conversation(content="", tool_calls=[{"id": call_id, **_PROBE_CALL}] * call_count)
        except BadRequestError:
            return ""
        if _PROBE_DESCRIPTION not in prompt:  # the template ignores `tools`
            return ""
        reply = conversation.removeprefix(commonprefix([prompt, conversation]))  # noqa: RUF071
        stop_pattern = "|".join(map(self._assign_marker, self._stop_ids))
        return re.split(stop_pattern, reply)[0].strip()


def _find_reasoning_token_ids(tokenizer: TextTokenizer) -> list[int]:
    """Return the ids of the control tokens that start and end reasoning, or [] if the tokenizer has none."""
    for tags in THINKING_TAGS:
        token_ids: Any = [tokenizer.backend_tokenizer.token_to_id(tag) for tag in tags]
        if tokenizer.control_ids.issuperset(token_ids):
            return token_ids
    return []
