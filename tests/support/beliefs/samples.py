"""A one-commit narrative, and a belief about it in the generator's output format."""

NARRATIVE = "2026-03-02T10:00:00Z 1a2b3c4d Ana(a+c) :: Fix retry | ~net/client.py+4/-1@{retry} +a, b.md+1/-0"


def format_belief(statement, commit="1a2b3c4d", files="net/client.py", confidence="high"):
    evidence = f"- Commit: {commit}\n- Files: {files}\n- Pattern: Seen twice"
    return f"Belief: {statement}\nEvidence:\n{evidence}\nConfidence: {confidence}\n\n"
