"""Opens the user's model, whatever made it."""
