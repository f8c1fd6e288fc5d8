"""Benchmarks and checks. Each file is a command, and the folders hold what the commands share."""
