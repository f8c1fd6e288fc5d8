"""The expert cache: its live control, what it measures and reports, and its hot set."""
