"""The inference routes. Each dialect translates to the one request path in `core`, and back."""
