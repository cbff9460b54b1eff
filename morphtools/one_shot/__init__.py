"""`prune`: a smaller model with no training."""
