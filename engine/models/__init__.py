"""Finds, checks, lists and deletes a model's files."""
