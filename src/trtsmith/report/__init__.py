"""Results as a self-contained HTML page."""
