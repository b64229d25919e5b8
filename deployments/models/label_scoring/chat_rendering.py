"""Renders chat templates for scoring: the next token must be the answer, and the prompt must not depend on the date."""

import json
import re
from datetime import datetime
from typing import Any

from deployments.common.errors import BadRequestError
from deployments.engine.tokenizer import THINKING_TAGS, TextTokenizer

ChatMessages = list[dict[str, Any]]

# The date that Llama 3's templates use without a clock. Margins depend on it, so changing it makes certificates stale.
_FIXED_DATE = datetime(2024, 7, 26)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(?:"([^"]*)"|'([^']*)')\s*\)""")


def render_for_scoring(tokenizer: TextTokenizer, messages: ChatMessages) -> str:
    """Render the chat template with thinking disabled or closed, and with a fixed date."""
    return _close_thinking(tokenizer, tokenizer.apply_chat_template(messages, **_get_template_arguments(tokenizer)))


def render_as_certa(tokenizer: TextTokenizer, messages: ChatMessages) -> str:
    """Render `messages` as the CERTA project's calibration script does, so that its published thresholds apply.

    That script (`src/inference/forward_prop_gpu.py` in Ali-Lazem/CERTA) omits an empty system message, and merges one
    into the user's only if the template raises an error. It then tokenizes with special tokens, so the caller must
    add them, even after a template's own BOS.
    """
    messages = [message for message in messages if message["content"] or message["role"] != "system"]
    merged_text = "\n\n".join(message["content"] for message in messages).strip()
    if not tokenizer.has_chat_template:
        return merged_text
    arguments = _get_template_arguments(tokenizer)
    try:
        rendered = tokenizer.render_chat_template(messages, arguments)
    except BadRequestError:
        if [message["role"] for message in messages] != ["system", "user"]:
            return render_for_scoring(tokenizer, messages)
        rendered = tokenizer.render_chat_template([{"role": "user", "content": merged_text}], arguments)
    return _close_thinking(tokenizer, rendered)


def _get_template_arguments(tokenizer: TextTokenizer) -> dict[str, Any]:
    """Return the chat template arguments that disable thinking and fix the date."""
    # Qwen3's template reads `enable_thinking`, and DeepSeek-V3.1's reads `thinking`.
    arguments: dict[str, Any] = {"enable_thinking": False, "thinking": False}
    if "strftime_now" in str(tokenizer.hf_tokenizer.chat_template):
        # transformers passes no function to a template, so replace each call by its result. Any other use fails.
        arguments["chat_template"] = _STRFTIME_CALL.sub(_format_fixed_date, tokenizer.hf_tokenizer.get_chat_template())
        arguments["strftime_now"] = True
    return arguments


def _format_fixed_date(call: re.Match[str]) -> str:
    """Return the string literal that replaces one `strftime_now(...)` call in a template."""
    return json.dumps(_FIXED_DATE.strftime(call[1] or call[2] or ""))


def _close_thinking(tokenizer: TextTokenizer, rendered: str) -> str:
    """Append the closing tag if the prompt ends with an opening thinking tag, as DeepSeek-R1's always does."""
    for opening_tag, closing_tag in THINKING_TAGS:
        if rendered.rstrip().endswith(tokenizer.mark_trusted(opening_tag)):
            return f"{rendered.rstrip()}\n\n{tokenizer.mark_trusted(closing_tag)}\n\n"
    return rendered
