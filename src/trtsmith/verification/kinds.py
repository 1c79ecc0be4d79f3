"""The names of the rules that judge outputs."""

VALUES, LABELS, RANKED_ROWS, KEPT_ROWS = "values", "labels", "ranked rows", "kept rows"
