"""Call the running service through Ray, with no HTTP and no need of the appellate package."""

from ray import serve

handle = serve.get_app_handle("appellate")
fields = {"passage": "Paris is the capital of France.", "question": "is paris in france"}
result = handle.verify.remote(task="passage-question", fields=fields).result()
print(result["decision"], "from the", result["served_by"], "model")

messages = [{"role": "user", "content": "Name one river."}]
for chunk in handle.options(stream=True).chat_stream.remote(messages, max_tokens=20, temperature=0):
    print(*(choice["delta"]["content"] for choice in chunk["choices"]), end="", flush=True)
