"""Users' files, or seeded noise, as named arrays at the shapes to check."""
