"""Confirm that two servers give the same vectors: compare_vectors.py OLD_URL NEW_URL MODEL < texts.txt

Each URL is an OpenAI-style embeddings route, and each line of input is one text. OLD_API_KEY and
APPELLATE_API_KEY hold the servers' keys, if they have any.
"""

import os
import sys

import httpx
import numpy as np

old_url, new_url, model = sys.argv[1:]
texts = [line.rstrip("\n") for line in sys.stdin if line.strip()]


def fetch_embedding(url: str, key_variable: str, text: str) -> np.ndarray:
    headers = {"authorization": f"Bearer {os.environ.get(key_variable, 'unused')}"}
    response = httpx.post(url, json={"model": model, "input": text}, headers=headers, timeout=120).raise_for_status()
    return np.array(response.json()["data"][0]["embedding"])


old_vectors = np.array([fetch_embedding(old_url, "OLD_API_KEY", text) for text in texts])
new_vectors = np.array([fetch_embedding(new_url, "APPELLATE_API_KEY", text) for text in texts])
old_norms = np.linalg.norm(old_vectors, axis=1)
new_norms = np.linalg.norm(new_vectors, axis=1)
cosines = (old_vectors * new_vectors).sum(1) / old_norms / new_norms
norms_match = np.allclose(old_norms, new_norms, rtol=0.01)
print(f"Lowest cosine {cosines.min():.5f}, for text {cosines.argmin() + 1} of {len(texts)}")
if not norms_match:
    print(f"The norms differ: {old_norms.mean():.3f} before and {new_norms.mean():.3f} now. Send `normalize: false`.")
sys.exit(0 if cosines.min() > 0.999 and norms_match else 1)
