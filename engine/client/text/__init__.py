"""The front end's handle on the text helper."""
