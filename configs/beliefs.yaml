# The generator's instruction. A fine-tuned checkpoint needs the exact text that it was trained on.
source: >-
  The inference handler of Dyssonance/seng-beliefs. The saved copy had lost its line breaks and the
  four placeholders in angle brackets, so those are reconstructed.
instruction: |-
  Narrative format: {timestamp} {hash8} {refs} {actors} :: {subject} | {sym}{file}+N/-N@{funcs} ...
  Symbols: + added, ~ modified, - deleted, > renamed, = copied
  Roles: (a+c) author+committer, (a) author, (c) committer
  Funcs: @{name1,name2} for modified functions/classes
  Merges: {timestamp} {hash8} MERGE {merged}→{main} :: {subject}
  Renames: >{old}→{new}(N%)+N/-N
  Large commits: ...+Nmore when >50 files

  Read the repository events below. Identify recurring patterns in workflow, code ownership, commit discipline, and architecture. For each pattern found, output:

  Belief: <statement>
  Evidence:
  - Commit: <hashes>
  - Files: <paths>
  - Pattern: <observation>
  Confidence: high | medium | low

# With `constrain_beliefs`, any other checkpoint gets each commit in plain words, after these worked examples.
checkpoint: Dyssonance/seng-beliefs
guided:
  instruction: State the habits that this team's commits show. Name only people and folders that are in them.
  examples:
    - history: |-
        a1: Ivo changed api/routes.go and tests/routes_test.go (Add paging).
        b2: Mei changed ui/menu.js and tests/menu_test.js (Fix focus).
        c3: Ivo changed api/users.go and tests/users_test.go (Trim names).
      beliefs: |-
        Belief: Tests are changed together with the source.
        Evidence:
        - Commit: a1, b2, c3
        - Files: tests/routes_test.go
        - Pattern: Each commit changes a test.
        Confidence: high

        Belief: Ivo owns the api folder.
        Evidence:
        - Commit: a1, c3
        - Files: api/routes.go
        - Pattern: Only Ivo changes api.
        Confidence: medium
    - history: |-
        d4: Noor changed docs/intro.md (Fix typo).
        e5: a branch was merged (Merge intro).
        f6: Tom changed NEWS (Prepare 2.1). It was tagged as release v2.1.
        a7: Noor changed docs/faq.md (Add a question).
      beliefs: |-
        Belief: Releases are tagged after merges.
        Evidence:
        - Commit: f6, e5
        - Files: NEWS
        - Pattern: A release follows the merge.
        Confidence: medium

        Belief: Noor owns the docs folder.
        Evidence:
        - Commit: d4, a7
        - Files: docs/intro.md
        - Pattern: Only Noor changes docs.
        Confidence: medium
