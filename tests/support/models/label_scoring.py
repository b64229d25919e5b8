"""Load a verifier's label scoring model in the test's process."""

from deployments.config.models.verifier import VerifierConfig
from deployments.models.label_scoring.model import LabelScoringModel


def build_scorer_config(path, tasks=(), answers=("yes", "no"), reference=None, **stand_in):
    """Return a `VerifierConfig` whose stand-in, and by default its reference, is the checkpoint at `path`."""
    return VerifierConfig(
        stand_in={"model": path, **stand_in},
        reference={"model": reference or path},
        answers={"positive": answers[0], "negative": answers[1]},
        tasks=dict(tasks),
    )


async def load_scorer(load, *args, **options):
    """Return the warmed-up stand-in of `build_scorer_config(*args, **options)`, loaded with the `load` fixture."""
    config = build_scorer_config(*args, **options)
    return await load(LabelScoringModel, config.stand_in, config)
