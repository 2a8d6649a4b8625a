"""The files, inputs and graph of the user's model, and edited copies of it."""
