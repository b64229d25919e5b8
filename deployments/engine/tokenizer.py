"""Tokenization and chat templates. A tokenizer is immutable after loading, so threads can share it."""

import json
import math
import re
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError
from tokenizers import Encoding, Tokenizer, normalizers
from transformers import AutoTokenizer

from deployments.common.errors import BadRequestError, ContextLengthError, SetupError
from deployments.config.suitability import read_json
from deployments.engine.offload import raise_if_cancelled
from deployments.schemas.base import Truncate
from deployments.schemas.model import TokenSpan

THINKING_TAGS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]

_TRUNCATION_MARGIN_TOKENS = 128  # truncating a text changes no token that is at least this far from the truncation
_INITIAL_CHARACTERS_PER_TOKEN = 8  # for the first attempt to tokenize enough of a long text
_MAX_CHARACTERS_PER_TOKEN = 64  # prose has about 4, but WordPiece encodes a word of any length as one [UNK]
_MAX_CHARACTERS_PER_CALL = 200_000  # bounds the tokenizer's memory, and the work done after a cancellation
_WHITESPACE_RUN = re.compile(r"[ \t\r\n]{2,}")


class _PartialTokenIds(list[int]):
    """The ids of a text whose tokenization stopped at the character limit. It counts as too long at any length."""


def exceeds_length(token_ids: list[int], max_tokens: int) -> bool:
    """Return whether the text that `TextTokenizer` encoded as `token_ids` needs more than `max_tokens` tokens.

    `_PartialTokenIds` marks a text that was too long to tokenize fully, so it exceeds any limit.
    """
    return len(token_ids) > max_tokens or isinstance(token_ids, _PartialTokenIds)


def is_within_character_limit(character_count: int, max_tokens: int) -> bool:
    """Return whether a text of `character_count` characters is short enough that it might fit in `max_tokens`."""
    return character_count <= _get_character_limit(max_tokens)


def check_character_count(character_count: int, max_tokens: int, parameter: str) -> None:
    """Raise ContextLengthError if a text has too many characters to fit. This is cheaper than tokenizing it."""
    if not is_within_character_limit(character_count, max_tokens):
        raise ContextLengthError(
            f"{parameter}: {character_count:,} characters cannot fit the model's context of {max_tokens} tokens"
        )


@dataclass(slots=True)
class TokenizedInput:
    ids: list[int]
    token_type_ids: list[int] | None = None
    pooling_offset: int = 0  # the number of leading tokens that pooling excludes
    target_length: int = 0  # the number of trailing tokens that go to the decoder of an encoder-decoder model
    shared_prefix_length: int = 0  # the length of the prefix that all sequences of its request have in common
    candidate_ids: list[int] | None = None  # the next tokens whose logits are returned; None selects the answer tokens
    return_token_states: bool = False  # return each token's hidden state instead of the pooled vector

    def __len__(self) -> int:
        return len(self.ids)


class _TemplateSegment(NamedTuple):
    """A run of the post-processor's template: either an input text or special tokens."""

    text_index: int | None  # None for special tokens
    token_ids: list[int]
    token_type_id: int


class TextTokenizer:
    """A fast tokenizer that prevents user text from injecting control tokens, such as `<|im_end|>`, into a prompt.

    `encode_trusted` parses control tokens anywhere in the text. `encode_untrusted` uses a copy of the tokenizer in
    which each control token is renamed to a secret alias, and `mark_trusted` writes those aliases into our templates.
    """

    def __init__(self, model_directory: Path, *, lowercase: bool = False, templates: str = "") -> None:
        """Load the checkpoint's fast tokenizer, or raise SetupError.

        An added token that appears in `templates` or in the chat template also counts as a control token.
        """
        self.hf_tokenizer = AutoTokenizer.from_pretrained(model_directory, trust_remote_code=False)
        if not hasattr(self.hf_tokenizer, "backend_tokenizer"):
            raise SetupError(
                f"its tokenizer, {type(self.hf_tokenizer).__name__}, is Python-only; "
                "use a checkpoint with a fast tokenizer (tokenizer.json)"
            )
        self.backend_tokenizer: Tokenizer = self.hf_tokenizer.backend_tokenizer
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        if self.backend_tokenizer.get_vocab_size() <= len(self.hf_tokenizer.all_special_ids) + 1:
            raise SetupError(f"{model_directory} has no tokenizer files")
        if lowercase:
            steps = [normalizers.Lowercase(), self.backend_tokenizer.normalizer]
            self.backend_tokenizer.normalizer = normalizers.Sequence([step for step in steps if step])

        templates += str(self.hf_tokenizer.chat_template or "")
        control_tokens = {
            token_id: token.content
            for token_id, token in self.backend_tokenizer.get_added_tokens_decoder().items()
            if token.special or (token.content[0] in "<[" and token.content in templates)
        }
        self.control_ids = set(control_tokens)
        secret = secrets.token_hex(8)
        self._aliases = {token: f"{secret}x{token_id}x" for token_id, token in control_tokens.items()}
        self._swap_table = self._aliases | {alias: token for token, alias in self._aliases.items()}
        longest_first = sorted(self._swap_table, key=len, reverse=True)
        # "$^" is the fallback for a tokenizer with no control tokens: it matches no non-empty text.
        self._swap_pattern = re.compile("|".join(map(re.escape, longest_first)) or "$^")

        self._has_token_type_ids = "token_type_ids" in self.hf_tokenizer.model_input_names
        self._segments_by_text_count = {
            1: _split_template_segments(self.backend_tokenizer.encode("a")),
            2: _split_template_segments(self.backend_tokenizer.encode("a", "b")),
        }
        self._collapses_whitespace = (
            self.backend_tokenizer.encode("a \t\r\n\n  b").ids == self.backend_tokenizer.encode("a b").ids
        )
        hf_config = read_json(model_directory / "config.json")
        embedding_count = (hf_config.get("text_config") or hf_config).get("vocab_size", math.inf)
        self._ids_without_embedding = {
            token_id for token_id in self.backend_tokenizer.get_vocab().values() if token_id >= embedding_count
        }

    def encode_trusted(self, texts: Sequence[str], max_tokens: int, *, from_end: bool = False) -> list[list[int]]:
        """Tokenize `texts`, parsing any control tokens in them and adding no special tokens.

        Return each text's first `max_tokens` + 1 ids (last, with `from_end`), so `exceeds_length` detects overflow.
        """
        return _TruncatingEncoder(self.backend_tokenizer, self._collapses_whitespace, from_end).encode_texts(
            texts, max_tokens + 1
        )

    def encode_untrusted(self, texts: Sequence[str], max_tokens: int, *, from_end: bool = False) -> list[list[int]]:
        """As `encode_trusted`, but a control token is plain text unless `mark_trusted` replaced it with its alias."""
        encoder = _TruncatingEncoder(self._aliased_tokenizer, self._collapses_whitespace, from_end)
        return encoder.encode_texts(texts, max_tokens + 1)

    def resolve_truncation(self, requested: Truncate | None) -> Truncate:
        """Return the request's `truncate`, or the checkpoint's `truncation_side` if the request has none."""
        return requested or ("start" if self.hf_tokenizer.truncation_side == "left" else "end")

    def mark_trusted(self, template: str) -> str:
        """Return `template` with each control token swapped for the secret alias that `encode_untrusted` parses.

        Aliases are swapped back too, so a second call restores the text.
        """
        return self._swap_pattern.sub(lambda match: self._swap_table[match[0]], template)

    def add_special_tokens(self, *texts: list[int]) -> TokenizedInput:
        """Put the checkpoint's special tokens, such as [CLS] and [SEP], around the ids of one text or of a pair."""
        token_ids: list[int] = []
        token_type_ids: list[int] = []
        for segment in self._segments_by_text_count[len(texts)]:
            segment_ids = segment.token_ids if segment.text_index is None else texts[segment.text_index]
            token_ids += segment_ids
            token_type_ids += [segment.token_type_id] * len(segment_ids)
        return TokenizedInput(token_ids, token_type_ids if self._has_token_type_ids else None)

    def count_special_tokens(self, text_count: int) -> int:
        """Return the number of tokens that `add_special_tokens` adds to one text, or to a pair."""
        segments = self._segments_by_text_count[text_count]
        return sum(len(segment.token_ids) for segment in segments if segment.text_index is None)

    @property
    def has_chat_template(self) -> bool:
        return bool(self.hf_tokenizer.chat_template)

    def apply_chat_template(self, messages: Sequence[Mapping[str, Any]], **arguments: Any) -> str:
        """Render the chat template, which includes any BOS token, as text for `encode_untrusted`.

        If the template has no system role, system messages are merged into the adjacent user message.
        """
        if not self.has_chat_template:
            raise BadRequestError("messages: this model has no chat template")
        conversation = [dict(message) for message in messages]
        if not self._has_system_role:
            conversation = _merge_system_messages(conversation)
        return self.render_chat_template(conversation, arguments)

    def render_chat_template(self, messages: list[dict[str, Any]], arguments: Mapping[str, Any]) -> str:
        """Render the chat template for `encode_untrusted`, without merging system messages into user messages.

        Raise BadRequestError if the template rejects `messages`.
        """
        # User text is swapped twice, which restores it. The template's own text is swapped once, to aliases.
        swapped_messages = self._swap_recursively(messages)
        swapped_arguments = self._swap_recursively(arguments)
        if "chat_template" in arguments:  # a template, not user text
            swapped_arguments["chat_template"] = arguments["chat_template"]
        try:
            return self.mark_trusted(self._apply_hf_template(swapped_messages, **swapped_arguments))
        except Exception as error:  # a template can raise any exception on unexpected values
            cause = type(error).__name__
            if isinstance(error, TemplateError):
                cause = self._swap_pattern.sub("", str(error))[:300]
            raise BadRequestError(f"messages: rejected by the model's chat template: {cause}") from None

    def replace_control_tokens(self, rendered: str, get_replacement: Callable[[int], str]) -> str:
        """Replace each control token in a rendered chat template with `get_replacement(token_id)`."""

        def replace_alias(match: re.Match[str]) -> str:
            return get_replacement(self.backend_tokenizer.token_to_id(self._swap_table[match[0]]) or 0)

        return self._swap_pattern.sub(replace_alias, rendered)

    def get_token_spans(self, text: str, add_special_tokens: bool) -> list[TokenSpan]:
        """Return each token of `text`, with its offsets in UTF-8 bytes."""
        [encoding] = self.backend_tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        byte_offsets = list(accumulate((len(character.encode()) for character in text), initial=0))
        tokens = zip(encoding.ids, encoding.tokens, encoding.special_tokens_mask, encoding.offsets, strict=True)
        spans: list[TokenSpan] = []
        for token_id, token, is_special, (start, stop) in tokens:
            if is_special:
                spans.append({"id": token_id, "text": token, "special": True, "start": None, "stop": None})
            else:
                spans.append(
                    {
                        "id": token_id,
                        "text": text[start:stop],
                        "special": False,
                        "start": byte_offsets[start],
                        "stop": byte_offsets[stop],
                    }
                )
        return spans

    def find_unknown_offsets(self, text: str) -> set[int]:
        """Return the offsets of the characters of `text` that are encoded as the unknown token."""
        unknown_id = self.hf_tokenizer.unk_token_id
        [encoding] = self.backend_tokenizer.encode_batch([text], add_special_tokens=False)
        offsets: set[int] = set()
        for token_id, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id == unknown_id:
                offsets.update(range(start, stop))
        return offsets

    def get_first_token_id(self, answer: str) -> int:
        """Return the id of the first token of `answer`. Raise SetupError if that token is whitespace or unknown."""
        token_ids = self.encode_trusted([answer], 1)[0]
        if not token_ids or not self.backend_tokenizer.decode(token_ids[:1]).strip():
            raise SetupError(
                f"the answer {answer!r} begins with a bare space or an unknown token; use another spelling"
            )
        return token_ids[0]

    def check_embeddable(self, token_ids: list[int], parameter: str) -> None:
        """Raise BadRequestError, naming `parameter`, for an id beyond the embedding table.

        On a GPU, looking up such an id would corrupt the CUDA context.
        """
        if not self._ids_without_embedding:
            return
        if invalid_ids := self._ids_without_embedding.intersection(token_ids):
            token = self.backend_tokenizer.id_to_token(min(invalid_ids))
            raise BadRequestError(f"{parameter} holds the token {token}, which has no embedding in this model")

    def check_token_ids(self, token_ids: Collection[int], parameter: str) -> None:
        """Raise BadRequestError if an id is not in the tokenizer's vocabulary."""
        invalid_ids = [token_id for token_id in set(token_ids) if self.backend_tokenizer.id_to_token(token_id) is None]
        if invalid_ids:
            raise BadRequestError(f"{parameter}: this model has no token {min(invalid_ids)}")

    def _swap_recursively(self, value: Any) -> Any:
        """Return a copy of `value` with control tokens and their aliases swapped in every nested string."""
        if isinstance(value, Mapping):
            return {self._swap_recursively(key): self._swap_recursively(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._swap_recursively(item) for item in value]
        return self.mark_trusted(value) if isinstance(value, str) else value

    def _apply_hf_template(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        arguments.setdefault("add_generation_prompt", True)
        return self.hf_tokenizer.apply_chat_template(messages, tokenize=False, **arguments)

    @cached_property
    def _has_system_role(self) -> bool:
        """Whether the chat template accepts a system message and includes its content."""
        sentinel = secrets.token_hex(8)
        messages = [{"role": "system", "content": sentinel}, {"role": "user", "content": "a"}]
        try:
            return sentinel in self._apply_hf_template(messages)
        except TemplateError:
            return False

    @cached_property
    def _aliased_tokenizer(self) -> Tokenizer:
        """A copy of the tokenizer in which each control token is renamed to its alias."""

        def rename_token(token: str) -> str:
            return self._aliases.get(token, token)

        tokenizer_json = json.loads(self.backend_tokenizer.to_str())
        for added_token in tokenizer_json["added_tokens"]:
            added_token["content"] = rename_token(added_token["content"])
        model = tokenizer_json["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {rename_token(token): token_id for token, token_id in model["vocab"].items()}
        else:
            model["vocab"] = [[rename_token(token), score] for token, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = rename_token(model["unk_token"])
        if "merges" in model:
            control_tokens = self._aliases.keys()
            model["merges"] = [pair for pair in model["merges"] if control_tokens.isdisjoint([*pair, "".join(pair)])]
        return Tokenizer.from_str(json.dumps(tokenizer_json))


class _TruncatingEncoder(NamedTuple):
    """Tokenizes only as many characters as a token limit needs, so that the cost of a huge text is bounded."""

    tokenizer: Tokenizer
    collapses_whitespace: bool
    from_end: bool

    def encode_texts(self, texts: Sequence[str], max_tokens: int) -> list[list[int]]:
        """Return the first `max_tokens` ids of each text, or the last with `from_end`."""
        required_tokens = max_tokens + _TRUNCATION_MARGIN_TOKENS
        initial_characters = _INITIAL_CHARACTERS_PER_TOKEN * required_tokens
        max_characters = _get_character_limit(max_tokens)
        chunk_size = max(_MAX_CHARACTERS_PER_CALL // initial_characters, 1)
        results = []
        for start in range(0, len(texts), chunk_size):
            chunk = texts[start : start + chunk_size]
            for text, token_ids in zip(chunk, self._encode_slices(chunk, initial_characters), strict=True):
                is_partial = False
                if len(text) > initial_characters and len(token_ids) < required_tokens:  # retry with a longer slice
                    if self.collapses_whitespace:
                        text = _WHITESPACE_RUN.sub(" ", text)
                    [token_ids] = self._encode_slices([text], max_characters)
                    is_partial = len(text) > max_characters
                kept_ids = token_ids[-max_tokens:] if self.from_end else token_ids[:max_tokens]
                results.append(_PartialTokenIds(kept_ids) if is_partial else kept_ids)
        return results

    def _encode_slices(self, texts: Sequence[str], character_count: int) -> list[list[int]]:
        """Tokenize the first `character_count` characters of each text, or the last with `from_end`."""
        raise_if_cancelled()
        slices = [text[-character_count:] if self.from_end else text[:character_count] for text in texts]
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(slices, add_special_tokens=False)]


def _get_character_limit(max_tokens: int) -> int:
    """Return the maximum number of characters of one text that are tokenized for a limit of `max_tokens`."""
    return _MAX_CHARACTERS_PER_TOKEN * (max_tokens + _TRUNCATION_MARGIN_TOKENS)


def _split_template_segments(sample: Encoding) -> list[_TemplateSegment]:
    """Split a sample encoding into runs of tokens that have the same source text and token type."""
    tokens: Any = zip(sample.sequence_ids, sample.type_ids, sample.ids, strict=True)
    segments = []
    for (text_index, token_type_id), run in groupby(tokens, key=lambda token: token[:2]):
        token_ids = [token_id for _, _, token_id in run]
        segments.append(_TemplateSegment(text_index, token_ids, token_type_id))
    return segments


def _merge_system_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Turn system messages into user messages, and join adjacent messages of one role, except for tool use."""
    merged_messages = []
    for role, run in groupby(messages, key=lambda message: "user" if message["role"] == "system" else message["role"]):
        group = list(run)
        if role == "tool" or any("tool_calls" in message for message in group):
            merged_messages += group
        else:
            content = "\n\n".join(message["content"] for message in group)
            merged_messages.append({**group[-1], "role": role, "content": content})
    return merged_messages
