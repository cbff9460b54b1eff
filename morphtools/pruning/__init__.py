"""Chooses the channels that fit a budget, and rebuilds the model without the rest."""
