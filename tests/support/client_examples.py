"""Inputs that the client tests share."""

QUERY = "What is the capital of France?"
DOCUMENTS = ["Bananas are yellow.", "Paris is the capital of France.", "Lyon is in France."]
MESSAGES = [{"role": "user", "content": "Name three rivers."}]
