"""How hosted providers and model servers respond, and the outcome that each response must have.

The rows paraphrase the providers' documentation and public bug reports. In a body, PROMPT stands for the request's
prompt and LABEL for the correct answer.
"""

from dataclasses import dataclass, field

PROMPT = "<<prompt>>"
LABEL = "<<label>>"
DECISION = "decision"  # the expected outcome is the correct label; any other outcome is an error code


@dataclass(frozen=True)
class Behavior:
    """`scope` says which requests get this response:

    - "call": one request, so that a retry succeeds.
    - "prompt": every request for one prompt.
    - "field": every request that has `rejected_field`.
    - "account": every request.
    """

    name: str
    scope: str
    expected_outcome: str
    status: int | None  # None closes the connection without a response
    body: object = None
    headers: dict = field(default_factory=dict)
    rejected_field: str | None = None
    is_billed: bool = False
    is_slow: bool = False


def build_error(message, code=None, param=None, error_type="invalid_request_error", **extra_fields):
    return {"error": {"message": message, "type": error_type, "param": param, "code": code, **extra_fields}}


def build_gemini_error(status, status_name, message, **extra_fields):
    return [{"error": {"code": status, "message": message, "status": status_name, **extra_fields}}]


def build_openrouter_error(status, message, **metadata):
    return {"error": {"code": status, "message": message, "metadata": metadata}}


def build_completion(content, finish_reason="stop", **message_fields):
    message = {"role": "assistant", "content": content, **message_fields}
    return {"choices": [{"index": 0, "finish_reason": finish_reason, "message": message}]}


def _reject_field(name, rejected_field, body, status=400):
    return Behavior(name, "field", DECISION, status, body, rejected_field=rejected_field)


def _fail_call(name, status, body=None, headers=None):
    return Behavior(name, "call", DECISION, status, body, headers or {})


def _reject_prompt(name, expected_outcome, status, body):
    return Behavior(name, "prompt", expected_outcome, status, body)


def _bill_prompt(name, expected_outcome, body, status=200, is_slow=False):
    return Behavior(name, "prompt", expected_outcome, status, body, is_billed=True, is_slow=is_slow)


def _fail_account(name, expected_outcome, status, body):
    return Behavior(name, "account", expected_outcome, status, body)


_TOO_LONG = "context_length_exceeded"
_REFUSED = "prompt_refused"
_BILLING = "insufficient_quota"
_UNAVAILABLE = "model_unavailable"
_QUOTA_MESSAGE = "You exceeded your current quota; see your plan and billing details."

BEHAVIORS = [
    _reject_field(
        "openai_temperature",
        "temperature",
        build_error("This model accepts only the default value.", "unsupported_value", "temperature"),
    ),
    _reject_field("anthropic_temperature", "temperature", build_error("`temperature` is deprecated for this model.")),
    _reject_field(
        "openrouter_upstream_temperature",
        "temperature",
        build_openrouter_error(400, "Provider returned error", raw='{"message": "temperature is not supported"}'),
    ),
    _reject_field(
        "openai_response_format", "response_format", build_error("Not for this model.", param="response_format")
    ),
    _reject_field(
        "openai_schema_size", "response_format", build_error("The enum is too long.", param="response_format")
    ),
    _reject_field(
        "groq_response_format", "response_format", build_error("The model does not support response format json_schema")
    ),
    _reject_field(
        "gemini_schema_size",
        "response_format",
        build_gemini_error(400, "INVALID_ARGUMENT", "The schema gives a constraint with too many states."),
    ),
    _reject_field(
        "fastapi_response_format",
        "response_format",
        {"detail": [{"loc": ["body", "response_format"], "msg": "Extra inputs are not permitted", "input": PROMPT}]},
        status=422,
    ),
    _fail_call("openai_rate_limit", 429, build_error("Slow down.", "rate_limit_exceeded"), {"retry-after": "0.02"}),
    _fail_call(
        "azure_rate_limit",
        429,
        build_error("Over the token rate limit.", "429"),
        {"retry-after": "86400", "retry-after-ms": "20"},
    ),
    _fail_call(
        "gemini_rate_limit",
        429,
        build_gemini_error(429, "RESOURCE_EXHAUSTED", _QUOTA_MESSAGE, details=[{}, {"retryDelay": "0.02s"}]),
    ),
    _fail_call("openrouter_rate_limit_in_200", 200, {"error": {"code": 429}}),
    _fail_call(
        "openrouter_error_in_choice",
        200,
        {"choices": [{"finish_reason": "error", **build_openrouter_error(502, "Upstream disconnected")}]},
    ),
    _fail_call("anthropic_overloaded", 529, build_error("Overloaded", error_type="overloaded_error")),
    _fail_call("llama_cpp_loading", 503, build_error("Loading model", 503, error_type="unavailable_error")),
    _fail_call("gateway_html", 502, "<html>Bad gateway: the upstream took too long</html>"),
    _fail_call("transient_400", 400, build_error(f"Invalid state while reading: {PROMPT}")),
    _fail_call("connection_closed", None),
    _reject_prompt("openai_invalid_prompt", _REFUSED, 400, build_error("Against the usage policy.", "invalid_prompt")),
    _reject_prompt("azure_prompt_filter", _REFUSED, 400, build_error("Filtered.", "content_filter", "prompt")),
    _reject_prompt(
        "openrouter_moderation",
        _REFUSED,
        403,
        build_openrouter_error(403, "The model requires moderation, and the input was flagged", flagged_input=PROMPT),
    ),
    _bill_prompt("gemini_filter", _REFUSED, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT"}]}),
    _bill_prompt("azure_output_filter", _REFUSED, build_completion(None, "content_filter")),
    _bill_prompt("openai_refusal", _REFUSED, build_completion(None, refusal="I cannot help with that.")),
    _reject_prompt("openai_context", _TOO_LONG, 400, build_error("Shorten it.", "context_length_exceeded", "messages")),
    _reject_prompt("anthropic_context", _TOO_LONG, 400, build_error("prompt is too long: 9000 tokens > 8000 maximum")),
    _reject_prompt(
        "gemini_context",
        _TOO_LONG,
        400,
        build_gemini_error(400, "INVALID_ARGUMENT", "The input token count (9000) exceeds the maximum (8000)."),
    ),
    _reject_prompt(
        "vllm_context",
        _TOO_LONG,
        400,
        {"object": "error", "message": "The maximum context length is 8000", "code": 400},
    ),
    _reject_prompt("vllm_negative_budget", _TOO_LONG, 400, build_error("max_tokens must be at least 1, got -7.", 400)),
    _reject_prompt(
        "llama_cpp_context", _TOO_LONG, 400, build_error("No fit.", 400, error_type="exceed_context_size_error")
    ),
    _reject_prompt(
        "openai_request_over_rate_limit",
        _TOO_LONG,
        429,
        build_error("Request too large: the limit is 8000 tokens a minute.", "rate_limit_exceeded"),
    ),
    _reject_prompt(
        "groq_request_over_rate_limit",
        _TOO_LONG,
        413,
        build_error("Request too large. Upgrade under settings/billing.", "rate_limit_exceeded"),
    ),
    _bill_prompt("two_labels", "no_label", build_completion(f"{LABEL} or another one")),
    _bill_prompt("unfinished_reasoning", "no_label", build_completion(f"<think>Perhaps {LABEL}", "length")),
    _bill_prompt("empty_content", "no_label", build_completion(None, "length")),
    _bill_prompt(
        "groq_invalid_json",
        "no_label",
        build_error("Failed to match the schema.", "json_validate_failed", failed_generation=PROMPT),
        status=400,
    ),
    _bill_prompt("code_fence", DECISION, build_completion(f'```json\n{{"label": "{LABEL}"}}\n```')),
    _bill_prompt("reasoning_block", DECISION, build_completion(f"<think>\nWhich one?\n</think>\n\n{LABEL}")),
    _bill_prompt("reasoning_without_start_tag", DECISION, build_completion(f'Hm.</think>{{"label": "{LABEL}"}}')),
    _bill_prompt("markdown_emphasis", DECISION, build_completion(f"**{LABEL}**")),
    _bill_prompt(
        "content_parts",
        DECISION,
        build_completion([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": LABEL}]),
    ),
    _bill_prompt("slow_reply", DECISION, build_completion(LABEL), is_slow=True),
    _fail_account("openai_quota", _BILLING, 429, build_error(_QUOTA_MESSAGE, "insufficient_quota")),
    _fail_account("anthropic_credit", _BILLING, 400, build_error("Your credit balance is too low.")),
    _fail_account("openrouter_credit", _BILLING, 402, build_openrouter_error(402, "Add funds.")),
    _fail_account("openai_key", _UNAVAILABLE, 401, build_error("Incorrect key.", "invalid_api_key")),
    _fail_account("gemini_key", _UNAVAILABLE, 400, build_gemini_error(400, "INVALID_ARGUMENT", "API key not valid.")),
    _fail_account("region_blocked", _UNAVAILABLE, 403, build_error("No.", "unsupported_country_region_territory")),
]
BEHAVIORS_BY_NAME = {behavior.name: behavior for behavior in BEHAVIORS}
