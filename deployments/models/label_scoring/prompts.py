"""Tokenizes a verifier's prompts for one model. A prompt is raw `inputs`, template `fields` or chat `messages`."""

from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path

from deployments.common.errors import BadRequestError, ContextLengthError
from deployments.config.models.verifier import LabelScorerConfig, VerifierConfig
from deployments.config.published import PUBLISHED_TASK
from deployments.engine.loader import get_context_length, read_config, resolve_max_length
from deployments.engine.tokenizer import TextTokenizer, TokenizedInput, check_character_count, exceeds_length
from deployments.models.label_scoring.chat_rendering import ChatMessages, render_as_certa, render_for_scoring
from deployments.models.label_scoring.label_choice import tokenize_labels
from deployments.models.unencodable_text import check_encodable
from deployments.schemas.verification.messages import Prompt
from deployments.schemas.verification.task import TaskDefinition, fill_template

# Fingerprints can contain the tokens of these conversations, so never change them.
_SAMPLE_CONVERSATIONS: list[ChatMessages] = [
    [{"role": "user", "content": "a"}],
    [{"role": "system", "content": "b"}, {"role": "user", "content": "a"}],
]
_MAX_SAMPLE_TOKENS = 1 << 16


class PromptEncoder:
    def __init__(self, model_directory: Path, config: LabelScorerConfig, verifier: VerifierConfig) -> None:
        hf_config = read_config(model_directory)
        templates = "".join(task.template or "" for task in verifier.tasks.values())
        self.tokenizer = TextTokenizer(model_directory, templates=templates)
        self.tokenize_labels = lru_cache(64)(partial(tokenize_labels, self.tokenizer))
        self._is_encoder_decoder = hf_config.is_encoder_decoder
        self._certa_tasks = _get_certa_tasks(verifier)
        position_limit = get_context_length(hf_config)
        self.max_length = resolve_max_length(config.max_length, position_limit, position_limit)

    def encode(self, prompt: Prompt, task: TaskDefinition) -> TokenizedInput:
        """Tokenize a prompt. Raise ContextLengthError if it is too long, or UnencodableTextError."""
        max_tokens = self.max_length
        if task.labels and not self._is_encoder_decoder:  # the start of a label follows the prompt
            max_tokens -= max(map(len, self.tokenize_labels(tuple(task.labels))))
        check_character_count(prompt.characters, max_tokens, "the prompt")
        text_ids, needs_special_tokens = self._tokenize(prompt, task, max_tokens)
        token_ids = self.tokenizer.add_special_tokens(text_ids).ids if needs_special_tokens else text_ids
        if exceeds_length(text_ids, max_tokens) or len(token_ids) > max_tokens:
            raise ContextLengthError(
                f"the prompt is longer than the model's {max_tokens} tokens, and cannot be truncated"
            )
        self.tokenizer.check_embeddable(token_ids, "the prompt")
        if self.tokenizer.hf_tokenizer.unk_token_id in text_ids:
            for parameter, text in _get_caller_texts(prompt).items():
                check_encodable(self.tokenizer, text, parameter, check_passages=True)
        return TokenizedInput(token_ids)

    def get_rendering_overrides(self, task_name: str, task: TaskDefinition) -> list[list[int]]:
        """Return the tokens of each sample conversation that this task renders differently from the chat template.

        The model's fingerprint hashes them, because its fixed test prompts do not use `messages`.
        """
        if not self.tokenizer.has_chat_template or (task.template and not task.chat):
            return []
        overrides = []
        for messages in _SAMPLE_CONVERSATIONS:
            with suppress(BadRequestError):  # the template rejects this conversation
                [default_ids] = self.tokenizer.encode_untrusted(
                    [self.tokenizer.apply_chat_template(messages)], _MAX_SAMPLE_TOKENS
                )
                token_ids, needs_special_tokens = self._tokenize_messages(messages, task_name, _MAX_SAMPLE_TOKENS)
                if needs_special_tokens:
                    token_ids = self.tokenizer.add_special_tokens(token_ids).ids
                if token_ids != default_ids:
                    overrides.append(token_ids)
        return overrides

    def _tokenize(self, prompt: Prompt, task: TaskDefinition, max_tokens: int) -> tuple[list[int], bool]:
        """Return the token ids, and whether the tokenizer's special tokens must be added to them."""
        if prompt.inputs is not None:
            return self.tokenizer.encode_trusted([prompt.inputs], max_tokens)[0], True
        if prompt.fields is None:
            messages = [message.model_dump() for message in prompt.messages or []]
            return self._tokenize_messages(messages, prompt.task, max_tokens)
        if task.chat:
            content = fill_template(task.template or "", prompt.fields) + task.format_options()
            return self._tokenize_messages([{"role": "user", "content": content}], None, max_tokens)
        text = fill_template(self.tokenizer.mark_trusted(task.template or ""), prompt.fields) + task.format_options()
        return self.tokenizer.encode_untrusted([text], max_tokens)[0], True

    def _tokenize_messages(
        self, messages: ChatMessages, task_name: str | None, max_tokens: int
    ) -> tuple[list[int], bool]:
        """Return the token ids of a conversation, and whether special tokens must be added to them.

        A task with thresholds from the CERTA paper is rendered as that paper's code renders it.
        """
        needs_special_tokens = True
        if task_name in self._certa_tasks:
            text = render_as_certa(self.tokenizer, messages)
        elif self.tokenizer.has_chat_template:
            text = render_for_scoring(self.tokenizer, messages)
            needs_special_tokens = False  # a chat template includes its own BOS
        else:  # a model such as flan-t5 reads plain text
            text = "\n\n".join(message["content"] for message in messages)
        return self.tokenizer.encode_untrusted([text], max_tokens)[0], needs_special_tokens


def _get_certa_tasks(verifier: VerifierConfig) -> set[str]:
    """Return the names of the tasks that use the CERTA project's published thresholds, and so its chat rendering."""
    task_names = {PUBLISHED_TASK} if verifier.certa else set()
    for name, task in verifier.tasks.items():
        if task.certificate and task.certificate.format_version is None and task.template is None:
            task_names.add(name)
    return task_names


def _get_caller_texts(prompt: Prompt) -> dict[str, str]:
    """Return each text that the caller sent, by parameter name. Each is checked for unknown tokens separately."""
    if prompt.inputs is not None:
        return {"inputs": prompt.inputs}
    if prompt.fields is not None:
        return {f"fields.{name}": text for name, text in prompt.fields.items()}
    return {f"messages.{index}": message.content for index, message in enumerate(prompt.messages or [])}
