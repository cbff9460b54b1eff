"""Chooses which channels stay."""
