"""Build tiny random checkpoints and tokenizers of real architectures, without downloads."""

import json
import random
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

WORDS = [
    "the",
    "a",
    "of",
    "in",
    "is",
    "was",
    "patient",
    "fever",
    "river",
    "city",
    "north",
    "capital",
    "France",
    "Paris",
    "retry",
    "client",
    "test",
    "small",
    "large",
    "yes",
    "no",
    "Yes",
    "No",
    "YES",
    "NO",
    "true",
    "false",
    "Query",
    "Document",
    "Relevant",
    "does",
    "not",
    "have",
    "water",
    "Alice",
    "Bob",
    "commit",
    "file",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GEMMA_CHAT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    "<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\n' + m.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
DECODERS = ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "gemma3"]


def make_text(word_count, seed=0):
    """Return `word_count` words drawn from `WORDS`. Equal arguments give equal text."""
    return " ".join(random.Random(f"{word_count} {seed}").choices(WORDS, k=word_count))


def make_mixed_texts():
    """Return eight texts of mixed lengths, one of them with non-ASCII characters."""
    return [
        "hi",
        make_text(150),
        make_text(7),
        make_text(7, 1),
        make_text(40),
        "a naïve river in 東京 is the north 🙂",
        make_text(7, 2),
        make_text(90),
    ]


def _make_corpus():
    return [make_text(30, seed) for seed in range(200)] + WORDS * 20 + ["abcdefghijklmnopqrstuvwxyz<>/|_.:?0123456789"]


def _wrap_tokenizer(tokenizer, **special_tokens):
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, model_max_length=256, **special_tokens)


def _set_post_processor(tokenizer, single_template, pair_template, token_names):
    """Make `tokenizer` add special tokens as the two templates specify."""
    tokens = [(name, tokenizer.token_to_id(name)) for name in token_names]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=single_template, pair=pair_template, special_tokens=tokens
    )


def _build_wordpiece_tokenizer(has_token_types):
    letters = "abcdefghijklmnopqrstuvwxyz[]"
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *letters,
        *(f"##{letter}" for letter in letters),
        *map(str.lower, WORDS),
    ]
    vocabulary = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    _set_post_processor(tokenizer, "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", ["[CLS]", "[SEP]"])
    input_names = ["input_ids", "attention_mask"]
    if has_token_types:
        input_names.append("token_type_ids")
    special_tokens = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return _wrap_tokenizer(tokenizer, model_input_names=input_names, **special_tokens)


def _build_unigram_tokenizer(single_template, pair_template):
    letters = sorted(set("".join(_make_corpus())) - {" "})
    pieces = [(token, 0.0) for token in ["<s>", "<pad>", "</s>", "<unk>"]]
    pieces += [(f"▁{word}", -3.0) for word in WORDS]
    pieces += [(letter, -6.0) for letter in ["▁", *letters]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    _set_post_processor(tokenizer, single_template, pair_template, ["<s>", "</s>"])
    return _wrap_tokenizer(tokenizer, bos_token="<s>", pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def _build_byte_level_tokenizer(is_gemma):
    turn_tokens = ["<start_of_turn>", "<end_of_turn>"] if is_gemma else ["<|im_start|>", "<|im_end|>"]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=440,
        special_tokens=["<pad>", "<eos>", "<bos>", *turn_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_make_corpus(), trainer)
    if is_gemma:
        _set_post_processor(tokenizer, "<bos> $A", "<bos> $A <bos> $B", ["<bos>"])
    else:
        tokenizer.add_tokens(["<think>", "</think>"])
    template = GEMMA_CHAT if is_gemma else CHATML
    return _wrap_tokenizer(tokenizer, pad_token="<pad>", eos_token="<eos>", bos_token="<bos>", chat_template=template)


def build_tokenizer(architecture):
    if architecture in ("bert", "distilbert", "modernbert", "deberta-v2"):
        return _build_wordpiece_tokenizer(has_token_types=architecture == "bert")
    if architecture in ("roberta", "xlm-roberta", "mpnet"):
        return _build_unigram_tokenizer("<s> $A </s>", "<s> $A </s> </s> $B </s>")
    if architecture in ("t5", "mt5"):
        return _build_unigram_tokenizer("$A </s>", "$A </s> $B </s>")
    return _build_byte_level_tokenizer(is_gemma=architecture.startswith("gemma"))


def _build_config(architecture, tokenizer, overrides):
    """Return a two-layer config of `architecture`, updated with `overrides`."""
    special_token_ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    options = {"vocab_size": len(tokenizer), **special_token_ids}
    if architecture in ("t5", "mt5"):
        options |= {
            "d_model": 64,
            "d_kv": 16,
            "d_ff": 128,
            "num_layers": 2,
            "num_heads": 4,
            "decoder_start_token_id": 1,
        }
    else:
        options |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
        options |= {"max_position_embeddings": 1024 if architecture in DECODERS else 258, "initializer_range": 0.2}
    if architecture in DECODERS:
        options |= {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False}
    window_options = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    options |= {
        "mistral": {"sliding_window": 12},
        "gemma2": {
            **window_options,
            "query_pre_attn_scalar": 8,
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
        },
        "gemma3_text": window_options,
        "gemma3": window_options,
        "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3},
        "distilbert": {"hidden_dim": 128},
    }.get(architecture, {})
    if architecture == "gemma3":
        vision_config = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return hf.Gemma3Config(text_config=options | overrides, vision_config=vision_config, tie_word_embeddings=False)
    return hf.AutoConfig.for_model(architecture, **options | overrides)


def build_checkpoint(model_directory, architecture, auto_class=None, seed=0, **overrides):
    """Save a random checkpoint with its tokenizer in `model_directory`, and return its path."""
    tokenizer = build_tokenizer(architecture)
    config = _build_config(architecture, tokenizer, overrides)
    torch.manual_seed(seed)
    default_class = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    model = (auto_class or default_class).from_config(config)
    if architecture == "mt5" and hasattr(model, "decoder"):
        # Unlike T5, mT5 does not scale its decoder's output. Unscaled, the answer tokens' probability is negligible.
        model.decoder.final_layer_norm.weight.data *= config.d_model**-0.5
    model.save_pretrained(model_directory)
    tokenizer.save_pretrained(model_directory)
    return str(model_directory)


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content))


def build_published_thresholds(base_model, method="NF4", tau_yes=0.0625, tau_no=0.1875, answers=("YES", "NO")):
    """Return the content of a `certa_thresholds.json` in CERTA's published format."""
    levels = {"0.01": (None, None), "0.05": (tau_yes, tau_no), "0.10": (0.0, 0.0)}
    return {
        "method": method,
        "base_model": base_model,
        "answer_tokens": {"YES": answers[0], "NO": answers[1]},
        "certificate": {"delta": 0.1, "grid": 50},
        "alpha": {
            key: {"marginal": {"tau": 0.0}, "class_conditional": {"tau_yes": yes, "tau_no": no, "cp_yes_pct": 5.1}}
            for key, (yes, no) in levels.items()
        },
    }


def build_certa_directory(output_directory, base_model, quantizer="bnb", bits=4, default_alpha=0.05, **thresholds):
    """Write CERTA's config and thresholds files to `output_directory`, and return its path."""
    certa_config = {"base_model": base_model, "quantizer": quantizer, "bits": bits, "default_alpha": default_alpha}
    write_json(Path(output_directory) / "certa_config.json", certa_config)
    method = "NF4" if bits == 4 else "LLMINT8"
    write_json(
        Path(output_directory) / "certa_thresholds.json", build_published_thresholds(base_model, method, **thresholds)
    )
    return str(output_directory)


def edit_json(path, **changes):
    """Update the top-level keys of the JSON file at `path`."""
    write_json(path, json.loads(Path(path).read_text()) | changes)


def balance_answers(path, prompts):
    """Shift the checkpoint's YES embedding in `lm_head` so that about half of `prompts` get YES. Return `path`."""
    model = hf.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = hf.AutoTokenizer.from_pretrained(path)
    yes_id = tokenizer.encode("YES", add_special_tokens=False)[0]
    no_id = tokenizer.encode("NO", add_special_tokens=False)[0]
    with torch.no_grad():
        hidden_states = [model.model(**tokenizer(prompt, return_tensors="pt"))[0][0, -1] for prompt in prompts]
        mean_state = torch.stack(hidden_states).mean(0)
        weight = model.lm_head.weight
        weight[yes_id] -= (weight[yes_id] - weight[no_id]) @ mean_state * mean_state / (mean_state @ mean_state)
    model.save_pretrained(path)
    return path
