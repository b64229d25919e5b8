"""vLLM's truncation fields, which its embedding, reranking and classification requests share."""

from typing import Literal

from deployments.schemas.base import Count, RequestModel, Truncate


class VllmTruncation(RequestModel):
    truncate_prompt_tokens: Count | Literal[-1] = -1
    truncation_side: Literal["left", "right"] | None = None

    @property
    def max_length(self) -> int | None:
        """The token limit in `truncate_prompt_tokens`, or None if that is -1, which selects the model's limit."""
        return self.truncate_prompt_tokens if self.truncate_prompt_tokens > 0 else None

    def get_truncation_side(self, protocol_side: Truncate | None = None) -> Truncate | None:
        """Return the side to truncate, or None for the checkpoint's default.

        `protocol_side` comes from the route's own truncation field. It takes precedence, except that
        `truncation_side="left"` overrides "end".
        """
        if self.truncation_side == "left" and protocol_side != "none":
            return "start"
        if protocol_side:
            return protocol_side
        return "end" if self.truncation_side else None
