"""Embed with the openai client, rerank with the cohere client, and get a checked answer."""

import os

import cohere
import httpx
import openai

URL = os.environ.get("APPELLATE_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("APPELLATE_API_KEY", "unused")
QUERY = "What is the capital of France?"
DOCUMENTS = ["Bananas are rich in potassium.", "Paris is the capital of France.", "Lyon is a city in France."]

embeddings = openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY).embeddings.create(model="embedder", input=DOCUMENTS)
print(len(embeddings.data), "vectors of", len(embeddings.data[0].embedding))

ranking = cohere.ClientV2(KEY, base_url=URL).rerank(model="reranker", query=QUERY, documents=DOCUMENTS, top_n=1)
print("Best:", DOCUMENTS[ranking.results[0].index])

body = {"query": QUERY, "documents": DOCUMENTS}
headers = {"authorization": f"Bearer {KEY}"}
for claim in httpx.post(f"{URL}/v1/answer", json=body, headers=headers, timeout=120).json()["claims"]:
    print("Supported:" if claim["supported"] else "UNSUPPORTED:", claim["text"])
