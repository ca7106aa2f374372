"""One compile from end to end, with its explanation, reproducers and cross-checks."""
