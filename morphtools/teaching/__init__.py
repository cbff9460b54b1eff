"""Lets the given model teach its smaller copy, with labels or without."""
