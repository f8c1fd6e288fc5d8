"""The models and inputs that are generated or fetched for a check."""
