"""Answers a question from documents, and checks each sentence."""
