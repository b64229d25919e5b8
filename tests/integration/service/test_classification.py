from huggingface_hub import InferenceClient

from tests.support import model_sets, oracles
from tests.support.models.encoders import compute_pipeline_scores

TEXTS = ["I loved this film.", "A dull, slow mess."]


def test_classification_routes_match_transformers_pipeline(service):
    expected = compute_pipeline_scores(model_sets.CLASSIFIER, TEXTS)
    hub_client = InferenceClient(model=f"{service.url}/models/classifier", api_key=service.key)
    replies = [
        service.post("/predict", {"inputs": [[text] for text in TEXTS]}),
        [service.post("/models/classifier/predict", {"inputs": text}) for text in TEXTS],
        service.post("/classify", {"input": TEXTS, "raw_scores": False})["data"],
        [[dict(prediction) for prediction in hub_client.text_classification(text)] for text in TEXTS],
        *service.call_handle(f"handle.classify.remote({TEXTS!r}).result()"),
    ]
    for reply in replies:
        assert [{prediction["label"]: prediction["score"] for prediction in row} for row in reply] == oracles.approx(
            expected
        )
        assert [row[0]["label"] for row in reply] == ["POSITIVE", "NEGATIVE"]
    vllm_results = service.post("/classify", {"model": model_sets.CLASSIFIER, "input": TEXTS})["data"]
    assert [(item["label"], item["probs"]) for item in vllm_results] == oracles.approx(
        [(max(scores, key=scores.get), [scores["NEGATIVE"], scores["POSITIVE"]]) for scores in expected]
    )


def test_predict_treats_two_texts_as_one_pair(service):
    [expected] = compute_pipeline_scores(model_sets.CLASSIFIER, [TEXTS])
    assert {
        prediction["label"]: prediction["score"] for prediction in service.post("/predict", {"inputs": TEXTS})
    } == oracles.approx(expected)
    assert service.http.post("/predict", json={"inputs": ["a", "b", "c"]}).status_code == 400
    assert service.http.get("/models/classifier/info").json()["model_type"]["classifier"]["id2label"]["1"] == "POSITIVE"
