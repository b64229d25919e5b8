"""Validates a request's tool calls and JSON content, and regenerates the calls that are invalid."""

from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from deployments.common.errors import BadRequestError, ContextLengthError
from deployments.engine.offload import run_in_thread
from deployments.models.generation.json_schema.validation import SchemaValidator, Violation
from deployments.schemas.generation.chat import ChatMessage, ChatRequest
from deployments.schemas.generation.completion import CompletionRequest
from deployments.schemas.generation.output import Output
from deployments.schemas.generation.tools import NamedFunction, NamedToolChoice, ToolCall, ToolCallParam

_RETRY_TEMPERATURES = (None, 1.0)  # None keeps the request's temperature
_RETRY_PROMPT = "The call was not run, because its arguments are invalid. {detail}\nCall {name} again, corrected."


class OutputValidator:
    """Validates one request's outputs against its JSON Schemas, since the grammar may accept more than they do."""

    def __init__(
        self, request: ChatRequest | CompletionRequest, generate: Callable[[ChatRequest], Awaitable[list[Output]]]
    ) -> None:
        self._request = request
        self._generate = generate
        self._constraint = request.constraint
        tools = request.callable_tools if isinstance(request, ChatRequest) else []
        self._tool_validators = {tool.name: SchemaValidator(tool.arguments_schema) for tool in tools}
        self._content_parts: defaultdict[int, list[str]] = defaultdict(list)
        self._retry_tokens: Counter[int] = Counter()

    async def validate_output(self, output: Output, echo_text: str = "") -> None:
        """Validate a choice's next output. Raise BadRequestError if it violates a JSON Schema of the request.

        Invalid tool arguments are first regenerated in place, and those tokens are added to `completion_tokens`.
        `echo_text`, the echoed prompt, is not validated.
        """
        for call in output.tool_calls:
            await self._validate_call(call, output.index)
        if output.finish_reason:
            output.completion_tokens += self._retry_tokens[output.index]
        if self._constraint is None or self._constraint.kind != "json":
            return
        self._content_parts[output.index].append(output.text)
        if output.finish_reason == "stop":
            content = "".join(self._content_parts[output.index]).removeprefix(echo_text)
            violation = await run_in_thread(partial(SchemaValidator(self._constraint.value).find_violation, content))
            if violation:
                raise BadRequestError(f"{self._constraint.field}: the generated output {violation.summary}")

    async def _validate_call(self, call: ToolCall, choice_index: int) -> None:
        """Regenerate the arguments of `call` in place if they violate its schema. Raise if the retries do too."""
        function = call["function"]
        find_violation = self._tool_validators[function["name"]].find_violation
        violation = await run_in_thread(partial(find_violation, function["arguments"]))
        for temperature in _RETRY_TEMPERATURES:
            if violation is None or not violation.detail:  # without a detail, the schema itself cannot be validated
                break
            try:
                [retry] = await self._generate(self._build_retry_request(call, violation, choice_index, temperature))
            except ContextLengthError:
                break
            self._retry_tokens[choice_index] += retry.completion_tokens
            if retry.tool_calls:
                function["arguments"] = retry.tool_calls[0]["function"]["arguments"]
                violation = await run_in_thread(partial(find_violation, function["arguments"]))
        if violation:
            raise BadRequestError(f"tools: {function['name']}: the generated call {violation.summary}")

    def _build_retry_request(
        self, call: ToolCall, violation: Violation, choice_index: int, temperature: float | None
    ) -> ChatRequest:
        """Return a request that shows the model `call` and its `violation`, and requires the same tool again."""
        request = self._request
        assert isinstance(request, ChatRequest)
        name = call["function"]["name"]
        call_id = "invalid00"  # constant, so that a seeded request is reproducible
        feedback = _RETRY_PROMPT.format(detail=violation.detail, name=name)
        history = request.messages[:-1] if request.continue_final_message else request.messages
        messages = [
            *history,
            ChatMessage(role="assistant", tool_calls=[ToolCallParam.parse_request({**call, "id": call_id})]),
            ChatMessage(role="tool", content=feedback, tool_call_id=call_id),
        ]
        overrides = {
            "messages": messages,
            "tool_choice": NamedToolChoice(function=NamedFunction(name=name)),
            "temperature": temperature or request.temperature,
            "seed": (request.seed or 0) + choice_index + 1,
            "n": 1,
            "logprobs": False,
            "continue_final_message": False,
            "add_generation_prompt": True,
        }
        return request.model_copy(update=overrides)
