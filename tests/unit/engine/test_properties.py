"""Seeded property tests of the parts that handle text and tokens."""

import json
from functools import cache

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

from deployments.api.admission import _check_json_limits
from deployments.common.errors import BadRequestError
from deployments.config.application import Limits
from deployments.engine.decode.cache.block_pool import BlockPool
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.engine.decode.sampler import sample_tokens
from deployments.engine.decode.scheduler import Scheduler
from deployments.engine.decode.sequence import SamplingParams, Sequence
from deployments.engine.tokenizer import TextTokenizer
from deployments.operations.answer.sentences import split_sentences, split_windows
from tests.support import checkpoints

seeded_settings = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@cache
def get_byte_level_tokenizer():
    return checkpoints.build_tokenizer("llama").backend_tokenizer


def build_text_strategy(*fragments):
    """Return a Hypothesis strategy for concatenations of up to 14 of `fragments`."""
    return st.lists(st.sampled_from(fragments), max_size=14).map("".join)


def build_sequence(prompt_length, max_new_tokens, **sampling):
    detokenizer = Detokenizer(get_byte_level_tokenizer(), [])
    return Sequence([5] * prompt_length, max_new_tokens, SamplingParams(**sampling), frozenset(), detokenizer)


@seeded_settings
@given(
    build_text_strategy("Alice", ":", "!", " ", "A", "🙂", "𠮷"),
    st.lists(build_text_strategy("Alice", ":", "🙂", "A").filter(bool), max_size=2),
)
@example(" Alice! Alice:", ["Alice:"])
def test_detokenizer_emits_text_up_to_stop_string(text, stop_strings):
    tokenizer = get_byte_level_tokenizer()
    detokenizer = Detokenizer(tokenizer, stop_strings)
    output = ""
    for token_id in tokenizer.encode(text).ids:
        if not detokenizer.stopped:
            output += detokenizer.add_token(token_id)
    output += detokenizer.flush()
    assert text.startswith(output)
    assert not any(stop in output for stop in stop_strings)
    assert output == text or any(text[len(output) :].startswith(stop) for stop in stop_strings)


def test_detokenizer_keeps_space_after_prompt_and_marker():
    tokenizer = checkpoints.build_tokenizer("t5").backend_tokenizer
    the_id, river_id = tokenizer.encode("the river", add_special_tokens=False).ids
    detokenizer = Detokenizer(tokenizer, [], {0: "\ud800"})
    assert detokenizer.add_token(0) == "\ud800"
    assert detokenizer.add_token(river_id) == " river"
    assert Detokenizer(tokenizer, [], context_ids=[the_id]).add_token(river_id) == " river"


@pytest.mark.parametrize("architecture", ["bert", "t5", "gemma", "qwen3"])
def test_untrusted_text_yields_no_control_token(tmp_path, architecture):
    checkpoints.build_tokenizer(architecture).save_pretrained(tmp_path)
    tokenizer = TextTokenizer(tmp_path, templates="<think>")
    control_ids = tokenizer.control_ids - {tokenizer.hf_tokenizer.unk_token_id}
    control_tokens = tokenizer.hf_tokenizer.convert_ids_to_tokens(sorted(control_ids))

    @seeded_settings
    @given(
        build_text_strategy(*control_tokens, "<", ">", "the", " ", "\n"),
        build_text_strategy("the", " river", "\n", "<", "é"),
    )
    def check_encoding(injected_text, plain_text):
        assert not control_ids & set(tokenizer.encode_untrusted([injected_text], 999)[0])
        template = f"{control_tokens[-1]}{{}} {control_tokens[0]}"
        expected = tokenizer.encode_trusted([template.format(plain_text)], 999)
        assert tokenizer.encode_untrusted([tokenizer.mark_trusted(template).format(plain_text)], 999) == expected

    check_encoding()


@seeded_settings
@given(
    build_text_strategy("Dr. Lee came", ". ", "He left", "!", "\n", " 2.5 mg ", "東京。", "x" * 70, "e.g. this"),
    st.integers(40, 200),
)
def test_sentences_and_windows_cover_text(text, window_size):
    sentences = split_sentences(text)
    assert "".join("".join(sentences).split()) == "".join(text.split())
    windows = split_windows(text, window_size)
    assert all(len(window) <= window_size for window in windows)
    for sentence in sentences:
        if len(sentence) < window_size // 2:
            assert any(sentence in window for window in windows)


def test_abbreviations_do_not_end_sentence():
    assert split_sentences("Dr. Lee gave 2.5 mg, e.g. Aspirin. It worked!\n1. Rest") == [
        "Dr. Lee gave 2.5 mg, e.g. Aspirin.",
        "It worked!",
        "1. Rest",
    ]


@pytest.mark.parametrize("character", [".", "x"])
def test_windows_cover_text_without_whitespace(character):
    assert sum(map(len, split_windows(character * 2_000_000, 600))) >= 2_000_000


@seeded_settings
@given(build_text_strategy("[", "{", "]", '"', "\\", ","), st.integers(5, 10))
def test_json_depth_ignores_string_contents(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    try:
        _check_json_limits(bytearray(json.dumps(value).encode()), Limits(json_depth=8))
    except BadRequestError:
        assert depth > 8
    else:
        assert depth <= 8


sequence_lengths = st.tuples(st.integers(1, 300), st.integers(1, 200))  # of the prompt and of the output


@settings(seeded_settings, max_examples=30)
@given(st.lists(st.lists(sequence_lengths, min_size=1, max_size=4), min_size=1, max_size=4))
def test_all_sequences_finish_within_cache_capacity(request_lengths):
    scheduler = Scheduler(BlockPool(32), max_num_seqs=3, max_num_batched_tokens=64)
    requests = [[build_sequence(*lengths) for lengths in request] for request in request_lengths]
    for seqs in requests:
        scheduler.add_request(seqs)
    for _ in range(20_000):
        scheduled = scheduler.schedule()
        if not scheduled:
            break
        assert scheduler.num_unreserved_tokens >= 0
        assert len(scheduled) <= 3
        for seq, num_tokens in scheduled:
            seq.num_computed_tokens += num_tokens
            assert seq.num_computed_tokens <= seq.num_reserved_tokens
            if not seq.num_uncomputed_tokens:
                seq.append_token(50)
    assert all(len(seq.output_ids) == seq.max_new_tokens for seqs in requests for seq in seqs)
    assert not scheduler.has_requests()


def test_small_request_preempts_bulk_request():
    scheduler = Scheduler(BlockPool(32), max_num_seqs=8, max_num_batched_tokens=64)
    scheduler.add_request([build_sequence(100, 10) for _ in range(50)])
    scheduler.schedule()
    seq = build_sequence(10, 10)
    scheduler.add_request([seq])
    assert (seq, 10) in scheduler.schedule()


def test_top_p_applies_after_temperature():
    probs = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
    seqs = [build_sequence(1, 1, temperature=0.7, top_p=0.8, seed=(n, 0)) for n in range(3000)]
    token_ids = sample_tokens(torch.tensor(0.7 * np.log(probs)).float().repeat(3000, 1), seqs)
    counts = np.bincount(token_ids, minlength=5)
    assert counts[0] == counts[2] == 0
    assert chisquare(counts[[1, 3, 4]], 3000 * probs[[1, 3, 4]] / 0.85).pvalue > 0.01


def test_rare_tokens_keep_their_probability_mass():
    logits = torch.tensor([0.0] + [-np.log(20_000)] * 20_000).float()
    token_ids = sample_tokens(logits.repeat(1000, 1), [build_sequence(n + 1, 1, temperature=1) for n in range(1000)])
    assert 450 < token_ids.count(0) < 550
    assert len(set(token_ids)) > 450


def test_sampling_params_apply_per_sequence():
    seqs = [
        build_sequence(1, 9),
        build_sequence(1, 9, frequency_penalty=0.3),
        build_sequence(1, 9, presence_penalty=0.3),
        build_sequence(1, 9, temperature=2, top_p=1e-60),
        build_sequence(1, 9, temperature=1, top_p=0.5),
    ]
    for seq in seqs:
        seq.output_ids += [1, 1]
    logits = torch.tensor([0.0, 1.0, 0.5]).repeat(5, 1)
    logits[4, 0] = torch.nan
    assert sample_tokens(logits, seqs) == [1, 2, 1, 1, None]


def test_sampling_filters_match_transformers():
    logits = torch.linspace(0, 2, 12)[None]
    warpers = [
        hf.TemperatureLogitsWarper(0.8),
        hf.TopKLogitsWarper(7),
        hf.TopPLogitsWarper(0.9),
        hf.MinPLogitsWarper(0.4),
    ]
    probs = hf.LogitsProcessorList(warpers)(None, logits.clone()).double().softmax(1)[0].numpy()
    sampling = {"temperature": 0.8, "top_k": 7, "top_p": 0.9, "min_p": 0.4}
    filtered_seqs = [build_sequence(1, 1, seed=(n, 0), **sampling) for n in range(3000)]
    unfiltered_seqs = [build_sequence(n + 1, 1, temperature=2) for n in range(200)]
    seqs = filtered_seqs + unfiltered_seqs
    token_ids = sample_tokens(logits.repeat(len(seqs), 1), seqs)
    counts = np.bincount(token_ids[:3000], minlength=12)
    assert not counts[probs == 0].any()
    assert min(token_ids[3000:]) < 3
    assert chisquare(counts[probs > 0], 3000 * probs[probs > 0]).pvalue > 0.001
