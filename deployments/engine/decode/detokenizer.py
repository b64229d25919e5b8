"""Incremental detokenization: emits only complete characters, and truncates the text at the first stop string."""

from collections.abc import Mapping, Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        stop_strings: list[str],
        markers: Mapping[int, str] | None = None,
        context_ids: Sequence[int] = (),
    ) -> None:
        """`markers` maps control token ids to the text to emit for them.

        `context_ids` holds the token ids that precede the output, so that the output keeps its leading space.
        """
        self.stopped = False  # a stop string was found
        self._tokenizer = tokenizer
        self._stop_strings = stop_strings
        self._markers = markers or {}
        prefix_ids = list(context_ids)
        ends_mid_character = tokenizer.decode(prefix_ids).endswith("\ufffd")
        self._stream = DecodeStream(None if ends_mid_character else prefix_ids, skip_special_tokens=True)
        self._pending_ids: list[int] = []  # tokens of an incomplete character
        self._buffered_text = ""  # text that may be the start of a stop string

    def add_token(self, token_id: int) -> str:
        """Decode one more token, and return the new text, or "" while a character or a stop string is incomplete."""
        if token_id in self._markers:
            # SentencePiece drops a leading space, so restart the stream with a dummy prefix.
            prefix_ids = self._tokenizer.encode("a", add_special_tokens=False).ids
            self._stream = DecodeStream(prefix_ids, skip_special_tokens=True)
            self._pending_ids.clear()
            return self._apply_stop_strings(self._markers[token_id])
        self._pending_ids.append(token_id)
        try:
            text = self._stream.step(self._tokenizer, token_id)
        except Exception:  # tokenizers raises a bare Exception when an invalid byte changes the preceding characters
            self._stream = DecodeStream(skip_special_tokens=True)
            text = self._tokenizer.decode(self._pending_ids)
        if text is None:
            return ""
        self._pending_ids.clear()
        return self._apply_stop_strings(text)

    def flush(self) -> str:
        """Return the text that is still buffered at the end of the output."""
        if self.stopped:
            return ""
        text = self._apply_stop_strings(self._tokenizer.decode(self._pending_ids))
        return text + self._buffered_text

    def _apply_stop_strings(self, new_text: str) -> str:
        """Return the buffered and new text up to the first stop string, and set `stopped` if there is one.

        A suffix that could start a stop string is buffered instead of returned.
        """
        text = self._buffered_text + new_text
        if not self._stop_strings:
            return text
        stop_indices = [text.find(stop) for stop in self._stop_strings if stop in text]
        if stop_indices:
            self.stopped = True
            self._buffered_text = ""
            return text[: min(stop_indices)]
        for index in range(len(text)):
            if any(stop.startswith(text[index:]) for stop in self._stop_strings):
                self._buffered_text = text[index:]
                return text[:index]
        self._buffered_text = ""
        return text
