"""The names of added nodes. The runtime reads them back, and loads sooner without onnx."""

MARK = "~"  # Between the name of the node that is served and the added operator.


def served_node(name: str) -> str:
    """The source's node that an added node stands for."""
    return name.partition(MARK)[0]
