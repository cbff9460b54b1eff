"""Ranks channels by unlabelled examples, and refits what a cut leaves."""
