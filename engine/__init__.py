"""Runs the model: its files, its placement in memory, and the processes that hold it."""
