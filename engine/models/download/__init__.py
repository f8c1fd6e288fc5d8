"""The child process that downloads a model, and converts the starter."""
