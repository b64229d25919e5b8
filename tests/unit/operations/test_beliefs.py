from deployments.common.errors import UnavailableError
from deployments.config.models.embedder import EmbedderConfig
from deployments.config.models.generator import GeneratorConfig
from deployments.operations.beliefs import Beliefs
from deployments.operations.embedding import Embedding
from deployments.schemas.beliefs import BeliefRequest
from tests.support.beliefs.samples import NARRATIVE, format_belief
from tests.support.fakes import FakeDeployment, build_registry


async def test_passes_are_returned_when_embedder_is_down():
    async def embed(_):
        raise UnavailableError("embedder is down")

    async def generate_passes(*_):
        return [[format_belief("Fixes are small"), format_belief("Fixes are small") + format_belief("Tests are rare")]]

    models = {"embedder": EmbedderConfig(model="a"), "generator": GeneratorConfig(model="b", instruction="")}
    registry = build_registry(
        models, {"embedder": FakeDeployment(embed=embed), "generator": FakeDeployment(generate_beliefs=generate_passes)}
    )
    response = await Beliefs(registry, Embedding(registry)).generate(BeliefRequest(narrative=NARRATIVE, mc_passes=2))
    assert [result.votes for result in response["mc_beliefs"]] == [2, 1]
    assert "embedder is down" in response["warning"]
