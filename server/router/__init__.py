"""The models that are served, one or several: their list, their turns and their memory budget."""
