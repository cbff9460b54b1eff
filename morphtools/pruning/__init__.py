"""`prune`: one cut, with no training."""
