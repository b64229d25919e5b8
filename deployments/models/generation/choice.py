"""The state of one choice of a request, which converts the engine's deltas to outputs."""

from collections.abc import Callable
from dataclasses import dataclass

from deployments.engine.decode.sequence import Sequence
from deployments.models.generation.reply.parser import ReplyParser
from deployments.schemas.generation.output import Delta, Output, TokenLogprob, TopLogprob

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for -inf, which JSON cannot represent


@dataclass
class ChoiceState:
    seq: Sequence
    get_token_bytes: Callable[[int], bytes]
    parser: ReplyParser | None = None  # None for a text completion
    include_reasoning: bool = True
    echo_text: str = ""  # prepended to the first output
    _is_first_output: bool = True

    @property
    def max_logprob_count(self) -> int:
        """The number of logprobs that this choice returns if it reaches `max_tokens`."""
        params = self.seq.params
        if params.logprobs is None:
            return 0
        token_count = self.seq.max_new_tokens
        if params.prompt_logprobs:
            token_count += len(self.seq.prompt_ids)
        return token_count * (params.logprobs + 1)

    def build_output(self, delta: Delta) -> Output:
        """Convert this choice's next delta: add the echoed prompt and logprobs, and extract reasoning and calls."""
        is_first = self._is_first_output
        self._is_first_output = False
        output = Output(
            index=delta.index,
            text=self.echo_text + delta.text if is_first else delta.text,
            finish_reason=delta.finish_reason,
            prompt_tokens=delta.prompt_tokens,
            completion_tokens=delta.completion_tokens,
            cached_tokens=delta.cached_tokens,
        )
        if self.parser:
            self.parser.parse_output(output)
            if not self.include_reasoning:
                output.reasoning = ""
        if self.seq.params.logprobs is not None:
            output.logprobs = self._format_logprobs(delta, is_first)
        return output

    def _format_logprobs(self, delta: Delta, is_first: bool) -> list[TokenLogprob]:
        """Return the logprobs of the tokens of `delta` in OpenAI's format."""
        entries: list[TokenLogprob] = []
        if is_first and self.seq.params.prompt_logprobs:
            entries.append({**self._format_logprob(self.seq.prompt_ids[0], None), "top_logprobs": []})
        for token in delta.scored_tokens:
            top_logprobs = [self._format_logprob(token_id, logprob) for token_id, logprob in token.top_logprobs]
            entries.append({**self._format_logprob(token.id, token.logprob), "top_logprobs": top_logprobs})
        return entries

    def _format_logprob(self, token_id: int, logprob: float | None) -> TopLogprob:
        token_bytes = self.get_token_bytes(token_id)
        return {
            "token": token_bytes.decode(errors="replace"),
            "logprob": None if logprob is None else max(logprob, _MIN_LOGPROB),
            "bytes": list(token_bytes),
        }
