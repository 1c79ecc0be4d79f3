"""The names of the rules that judge outputs."""

VALUES, PROBABILITIES, LABELS, RANKED_ROWS = "values", "probabilities", "labels", "ranked rows"
DETECTIONS = "detections"
