"""The `morphtools` command."""
