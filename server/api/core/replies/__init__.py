"""From the engine's tokens to the bytes of a response."""
