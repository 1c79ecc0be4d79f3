"""How added nodes are named, so that an engine's layers lead back to the source's nodes."""

MARK = "~"  # In an added node's name, it follows that of the source's node which it serves.
