"""Writes a model as the file that ships, quantizes that, and runs it in its own runtime."""
