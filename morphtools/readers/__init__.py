"""Reads the files of examples that users give the command."""
