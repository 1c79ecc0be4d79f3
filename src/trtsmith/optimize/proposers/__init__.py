"""Those who answer a failure or a miss with the next recipe. `search.py` lists them in order."""
