"""Decides where a model goes in memory, and loads it there."""
