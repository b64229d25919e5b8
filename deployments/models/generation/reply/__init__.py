"""The structure of a chat reply (reasoning, content, tool calls): its format, its grammar and its parser."""
