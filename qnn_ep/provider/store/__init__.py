"""What is kept on disk for later: the cache, outlines of models, and weights."""
