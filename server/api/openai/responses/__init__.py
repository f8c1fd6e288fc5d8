"""The Responses API, and the store of past responses."""
