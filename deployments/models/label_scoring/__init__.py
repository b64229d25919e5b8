"""Language models whose logits choose a label."""
