"""The public functions, one a file. `build.py` is the main job."""
