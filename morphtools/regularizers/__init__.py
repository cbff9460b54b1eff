"""Channel scores, and the regularizer that weighs them by cost."""
