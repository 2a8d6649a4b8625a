"""Rules and passes that make a legal graph cheaper, and compute the same function."""
