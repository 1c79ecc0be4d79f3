"""The options of every command. `--help` reads them, so nothing here imports NumPy."""
