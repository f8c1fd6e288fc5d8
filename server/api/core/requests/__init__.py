"""From the bytes of a request to its fields, whatever its dialect."""
