"""Expected values from plain transformers, one input at a time. This module imports none of the product's code."""

import pytest
import torch
import transformers as hf


def load_language_model(path, dtype=torch.float32, quantization=None, device="cpu"):
    """Return transformers' model, with eager attention, and its tokenizer."""
    is_encoder_decoder = hf.AutoConfig.from_pretrained(path).is_encoder_decoder
    options = {"dtype": dtype, "attn_implementation": "eager", "device_map": device}
    if quantization:
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_8bit=quantization == "int8",
            load_in_4bit=quantization == "nf4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    auto_class = hf.AutoModelForSeq2SeqLM if is_encoder_decoder else hf.AutoModelForCausalLM
    model = auto_class.from_pretrained(path, **options)
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False
    return model.eval(), hf.AutoTokenizer.from_pretrained(path)


@torch.no_grad()
def compute_answer_logits(model, input_ids):
    """Return the logits of the first token that `model` would generate after `input_ids`."""
    inputs = {"input_ids": torch.tensor([input_ids], device=model.device)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.tensor([[model.config.decoder_start_token_id]], device=model.device)
    return model(**inputs).logits[0, -1].float()


def compute_signed_margin(model, tokenizer, prompt, yes="yes", no="no"):
    """Return the logit of `yes` minus that of `no`. `prompt` is a string or a list of token ids."""
    logits = compute_answer_logits(model, tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt)
    answer_ids = [tokenizer.encode(answer, add_special_tokens=False)[0] for answer in (yes, no)]
    return float(logits[answer_ids[0]] - logits[answer_ids[1]])


@torch.no_grad()
def compute_pair_scores(path, query, passages, max_length=512):
    """Return a cross-encoder's relevance probability for `query` and each passage."""
    model = hf.AutoModelForSequenceClassification.from_pretrained(path).eval()
    tokenizer = hf.AutoTokenizer.from_pretrained(path)
    scores = []
    for passage in passages:
        pair = tokenizer([[query, passage]], truncation="only_second", max_length=max_length, return_tensors="pt")
        logits = model(**pair).logits[0]
        scores.append(float(logits.softmax(0)[1] if len(logits) == 2 else logits.sigmoid()))
    return scores


@torch.no_grad()
def compute_mean_vectors(path, texts, max_length=512, auto_class=hf.AutoModel):
    """Return the normalized, mean-pooled last hidden state of each text."""
    model = auto_class.from_pretrained(path, attn_implementation="eager")
    tokenizer = hf.AutoTokenizer.from_pretrained(path)
    states = []
    for text in texts:
        inputs = tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt")
        states.append(model(**inputs)[0][0])
    return torch.nn.functional.normalize(torch.stack([state.mean(0) for state in states])).numpy()


def generate_greedy(model, tokenizer, messages, max_new_tokens, stop_tokens=()):
    """Decode greedily. Return the generated token ids and the prompt's token count."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(model.device)
    stop_ids = [tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(list(stop_tokens))]
    output = model.generate(**prompt, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stop_ids)
    return output[0, prompt.input_ids.shape[1] :].tolist(), prompt.input_ids.shape[1]


def approx(value):
    """Apply `pytest.approx` to each float nested in `value`, because rounding depends on the thread count."""
    if isinstance(value, dict):
        return {key: approx(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(approx, value))
    return pytest.approx(value, abs=2e-5) if isinstance(value, float) else value
