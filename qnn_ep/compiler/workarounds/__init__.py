"""Rules that give the backend only forms that it accepts, and computes correctly."""
