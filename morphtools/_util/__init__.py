"""Support code that knows nothing of models."""
