"""Explains a model or an engine: the HTML page, `inspect`, and where a result diverges."""
