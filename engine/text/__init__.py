"""Messages to token ids and back, in a helper process."""
