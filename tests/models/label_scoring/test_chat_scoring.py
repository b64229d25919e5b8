"""Chat templates of verifiers and LLM rerankers: thinking, dates, answer probability and CERTA's rendering."""

import pytest
import torch

from deployments.common.errors import SetupError
from deployments.config.models.reranker import LlmRerankerConfig
from deployments.models.reranking.llm import LlmRerankingModel
from deployments.schemas.reranking import RerankRequest
from deployments.schemas.verification.fingerprint import ANY_TASK
from deployments.schemas.verification.messages import Prompt
from tests.support import checkpoints, oracles
from tests.support.checkpoints import CHATML
from tests.support.models.encoders import RECIPES
from tests.support.models.label_scoring import load_scorer

YES_NO_RECIPE = RECIPES["yes-no"]
TASKS = {"chat": {"template": "{text}", "chat": True}, "plain": {"template": "{text}"}}
EMPTY_THINKING = "<think>\n\n</think>\n\n"
# Each case has a chat template, and the text expected before and after ChatML's own.
TEMPLATES = {
    "optional_thinking": (
        CHATML + "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}",
        "",
        EMPTY_THINKING,
    ),
    "forced_thinking": (CHATML + "{{ '<think>\n' }}{# </think> #}", "", EMPTY_THINKING),
    "date": ("{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}" + CHATML, "26 Jul 2024", ""),
}


def build_with_template(directory, chat_template, architecture="qwen3"):
    path = checkpoints.build_checkpoint(directory, architecture)
    (directory / "chat_template.jinja").write_text(chat_template)
    return path


@pytest.mark.parametrize("case", TEMPLATES)
async def test_scoring_disables_thinking_and_fixes_date(load, tmp_path, case):
    chat_template, prefix, suffix = TEMPLATES[case]
    path = build_with_template(tmp_path, chat_template)
    oracle = oracles.load_language_model(path)

    def compute_expected_margin(content):
        prompt = f"{prefix}<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n{suffix}"
        return pytest.approx(oracles.compute_signed_margin(*oracle, prompt), abs=1e-4)

    prompts = [Prompt(messages=[{"role": "user", "content": "river"}]), Prompt(task="chat", fields={"text": "river"})]
    scorer = await load_scorer(load, path, TASKS)
    assert (await scorer.score_prompts(prompts)).signed_margins == [compute_expected_margin("river")] * 2
    reranker = await load(LlmRerankingModel, LlmRerankerConfig(model=path, recipe=YES_NO_RECIPE))
    [logit] = (await reranker.rerank(RerankRequest(query="city", documents=["river"]))).logits
    question = "Is the document relevant to the query? Answer yes or no."
    assert logit == compute_expected_margin(f"Query: city\n\nDocument: river\n\n{question}")


@pytest.mark.parametrize("case", [*TEMPLATES, "unaffected"])
async def test_fingerprint_changes_only_with_rendering(load, tmp_path, case):
    """A task with a plain template never renders a chat, so its hash is that of the tokenizer's files."""
    path = build_with_template(tmp_path, TEMPLATES[case][0] if case in TEMPLATES else CHATML)
    fingerprints = (await load_scorer(load, path, TASKS)).loaded.fingerprints
    for task in (ANY_TASK, "chat"):
        assert (fingerprints[task].tokenizer == fingerprints["plain"].tokenizer) == (case == "unaffected")


async def test_negligible_answer_probability_is_refused(load, tmp_path):
    path = checkpoints.build_checkpoint(tmp_path, "qwen3")
    network, tokenizer = oracles.load_language_model(path)
    with torch.no_grad():  # make `<think>` the next token after any prompt
        network.model.embed_tokens.weight[:, 0] = 100
        network.lm_head.weight[tokenizer.convert_tokens_to_ids("<think>"), 0] = 5
    network.save_pretrained(path)
    with pytest.raises(SetupError, match="'yes' and 'no' have a negligible probability"):
        await load_scorer(load, path, TASKS)
    with pytest.raises(SetupError, match="'yes' and 'no' have a negligible probability"):
        await load(LlmRerankingModel, LlmRerankerConfig(model=path, recipe=YES_NO_RECIPE))


@pytest.mark.parametrize(
    ("chat_template", "expected_text"),
    [
        ("{{ bos_token }}{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}", "system: a;user:b ;"),
        (
            "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
            "{{ m.role }}:{{ m.content }};{% endfor %}",
            "user:a\n\nb;",
        ),
        ("{{ bos_token }}{% for m in messages if m.role == 'user' %}user:{{ m.content }};{% endfor %}", "user:b ;"),
    ],
    ids=["system_supported", "system_rejected", "system_ignored"],
)
async def test_published_task_renders_messages_as_certa(load, tmp_path, chat_template, expected_text):
    path = build_with_template(tmp_path, chat_template, "gemma")
    certificate = checkpoints.build_published_thresholds(path, answers=("yes", "no"))
    model = await load_scorer(load, path, {"published": {"certificate": certificate}, "other": {}})
    network, tokenizer = oracles.load_language_model(path)
    expected_ids = tokenizer(f"<bos>{expected_text}").input_ids
    assert expected_ids[:2] == [tokenizer.bos_token_id] * 2
    messages = [{"role": "system", "content": " a"}, {"role": "user", "content": "b "}]
    prompts = [Prompt(task=task, messages=messages) for task in ("published", "other")]
    published_margin, other_margin = (await model.score_prompts(prompts)).signed_margins
    assert published_margin == pytest.approx(oracles.compute_signed_margin(network, tokenizer, expected_ids), abs=1e-4)
    assert other_margin != pytest.approx(published_margin, abs=1e-3)
    assert model.loaded.fingerprints["published"].describe_change(model.loaded.fingerprints["other"]) == "tokenizer"
