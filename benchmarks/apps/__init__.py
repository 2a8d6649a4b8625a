"""The applications that `applications.py` runs, their inputs, and their sessions."""
