"""Where an engine's bytes go."""
