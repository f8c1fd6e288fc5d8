"""Finds, downloads, converts and checks a model's files."""
