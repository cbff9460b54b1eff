"""Answers questions about a model, and changes nothing."""
