"""Agreement with the source in the terms of a task, for outputs whose meaning the user gives."""

import numpy as np


def top1(output: np.ndarray, reference: np.ndarray) -> float:
    """The share of samples with the same best class. Classes lie along the last long axis."""
    axis = max((axis for axis, size in enumerate(reference.shape) if size > 1), default=0)
    return float(np.mean(output.argmax(axis) == reference.argmax(axis)))


def dice(output: np.ndarray, reference: np.ndarray) -> float:
    """The mean Dice overlap of the foreground classes that either mask holds.

    Scores of shape (batch, classes, ...) take their best class. A single channel holds labels if
    its values are whole, probabilities if they lie from 0 to 1, and otherwise logits.
    """
    if reference.ndim > 3 and reference.shape[1] > 1:
        output, reference = output.argmax(1), reference.argmax(1)
    elif (reference != reference.round()).any():
        threshold = 0.5 if reference.min() >= 0 and reference.max() <= 1 else 0.0
        output, reference = output > threshold, reference > threshold
    else:
        output = output.round()
    pairs = (
        (output == label, reference == label) for label in np.union1d(output, reference) if label
    )
    overlaps = [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
    return float(np.mean(overlaps)) if overlaps else 1.0


METRICS = {"top1": top1, "dice": dice}
