"""`Pruner` and `prune`: measure, select, cut and refit, with no training."""
