"""One class for each of MorphNet's pairs of a score and a cost."""
