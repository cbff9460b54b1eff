"""From a learned structure to a narrower model."""
