"""Reads saved models of every format."""
