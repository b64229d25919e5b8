"""Loads a generator in the test's process, and runs requests on it."""

import asyncio

from deployments.config.models.generator import GeneratorConfig
from deployments.engine.decode.detokenizer import Detokenizer
from deployments.engine.decode.sequence import SamplingParams, Sequence
from deployments.models.generation.model import GenerationModel
from deployments.schemas.generation.chat import ChatRequest
from tests.support import oracles
from tests.support.checkpoints import make_text


async def load_generator(load, path, **options):
    """Load the checkpoint at `path` as a float32 generator, with the `load` fixture."""
    config = GeneratorConfig(model=path, instruction="List beliefs.", dtype="float32", **options)
    return await load(GenerationModel, config)


def build_user_messages(content):
    return [{"role": "user", "content": content}]


def build_chat_request(content="hi", **options):
    return ChatRequest.parse_request({"messages": build_user_messages(content), "max_tokens": 24, **options})


def build_sequence(model, prompt_ids, max_new_tokens=24, stop_ids=(), **sampling):
    detokenizer = Detokenizer(model.tokenizer.backend_tokenizer, [])
    return Sequence(prompt_ids, max_new_tokens, SamplingParams(**sampling), frozenset(stop_ids), detokenizer)


def build_request_sequences(model, request):
    """Return the engine sequences that `model` builds for `request`, one for each choice."""
    return [choice.seq for choice in model._build_choices(request)]


async def generate_ids(model, *seqs):
    """Run `seqs` as concurrent requests, and return the output ids of each."""
    await asyncio.gather(*(model.worker.complete([seq]) for seq in seqs))
    return [seq.output_ids for seq in seqs]


def build_background_sequences(model):
    """Return eight sequences to share a batch with: long and short, sampled and greedy, with and without dropout."""
    prompts = model.tokenizer.encode_trusted([make_text(3 + 40 * index) for index in range(8)], 1000)
    return [
        build_sequence(
            model, prompt_ids, 30 + index, temperature=index % 3 / 2, dropout=index % 2 == 1, seed=(index, 0)
        )
        for index, prompt_ids in enumerate(prompts)
    ]


async def assert_greedy_matches(model, path, contents, stop_token):
    """Assert that greedy output equals transformers' `generate`: unbatched, batched, and through `complete`."""
    hf_model, tokenizer = oracles.load_language_model(path)
    for content in contents:
        expected, prompt_tokens = oracles.generate_greedy(
            hf_model, tokenizer, build_user_messages(content), 24, [stop_token]
        )
        request = build_chat_request(content, temperature=0)
        [unbatched] = build_request_sequences(model, request)
        [batched] = build_request_sequences(model, request)
        assert await generate_ids(model, unbatched) == [expected]
        assert (await generate_ids(model, *build_background_sequences(model), batched))[-1] == expected
        [output] = await model.complete(request)
        assert output.text == tokenizer.decode(expected, skip_special_tokens=True)
        assert output.prompt_tokens == prompt_tokens
