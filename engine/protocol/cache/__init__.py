"""The expert cache as the front end sees it: what is wanted of it, on whose word, and what it holds."""
