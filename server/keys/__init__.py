"""The API keys: their file, and those that are accepted now."""
