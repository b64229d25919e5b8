"""A synthetic topic classification task, in which keywords determine the label."""

import random

KEYWORDS_BY_LABEL = {
    "Health": ["patient", "fever", "doctor", "nurse", "dose"],
    "Travel": ["river", "city", "Paris", "train", "hotel"],
    "lost": ["commit", "file", "retry", "client", "test"],  # collides with the audit outcome "lost"
}
FILLER_WORDS = ["the", "a", "of", "in", "is", "was", "small", "large", "does", "not", "have", "north", "Alice", "Bob"]
TEMPLATE = "{Story text} Which topic?"


def make_story(seed):
    """Return a text of eight words and a marker. One text in ten has no keyword, so its label is unlearnable."""
    rng = random.Random(seed)
    label = rng.choice(list(KEYWORDS_BY_LABEL))
    keyword_count = 3 if rng.random() > 0.1 else 0
    words = rng.choices(KEYWORDS_BY_LABEL[label], k=keyword_count) + rng.choices(FILLER_WORDS, k=8 - keyword_count)
    return " ".join([*rng.sample(words, 8), f"private{seed:06}"])


def get_topic(prompt):
    """Return the label of the prompt's keywords, or a deterministic random label if it has none."""
    words = prompt.partition(" Which topic?")[0].split()
    matching_labels = [label for label, keywords in KEYWORDS_BY_LABEL.items() if set(keywords) & set(words)]
    return matching_labels[0] if matching_labels else random.Random(" ".join(words)).choice(list(KEYWORDS_BY_LABEL))
