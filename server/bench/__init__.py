"""`expertd bench`: timing any OpenAI-compatible server from the client's side, and comparing two."""
