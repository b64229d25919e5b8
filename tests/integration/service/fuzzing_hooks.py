"""Schemathesis hooks that direct requests to deployed models and limit output length."""

from itertools import cycle

import schemathesis

MODEL_CYCLE = cycle(
    ["embedder", "reranker", "llm-reranker", "staged-reranker", "verifier", "generator", "sparse", None]
)
MODEL_BY_SUFFIX = {"/completions": "generator", "/embed_sparse": "sparse", "/embed_all": "embedder"}
LENGTH_LIMITS = {
    "/completions": {"max_tokens": 2, "max_completion_tokens": None, "n": 2},
    "/v1/beliefs": {"max_new_tokens": 2, "mc_passes": 1},
    "/v1/answer": {"max_tokens": 2},
}


@schemathesis.hook
def before_call(context, case, kwargs):
    path_suffix = "/" + case.path.rpartition("/")[2]
    model_name = MODEL_BY_SUFFIX.get(path_suffix) or next(MODEL_CYCLE)  # None keeps the generated name
    if model_name and "name" in (case.path_parameters or {}):
        case.path_parameters["name"] = model_name
    if isinstance(case.body, dict):
        case.body.update(LENGTH_LIMITS.get(case.path) or LENGTH_LIMITS.get(path_suffix, {}))
        if model_name:
            case.body.pop("model", None)
        if (case.path, model_name) == ("/models/{name}", "generator"):
            case.body["parameters"] = LENGTH_LIMITS["/v1/beliefs"]
