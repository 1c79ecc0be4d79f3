"""From the user's files to a model's inputs, and from its outputs to answers."""
