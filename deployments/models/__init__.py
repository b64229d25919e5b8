"""What each kind of model computes."""
