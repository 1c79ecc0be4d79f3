"""Turns a batch's decoded outputs into one answer for each picture or sample."""

from collections.abc import Mapping, Sequence

import numpy as np

from trtsmith.core.arrays import Arrays
from trtsmith.formats.records import Steps
from trtsmith.tasks.steps.placement import Placement, on_the_canvas

Answer = dict[str, np.ndarray | list[str] | str]


def answers(
    outputs: Mapping[str, np.ndarray], steps: Steps, placements: Sequence[Placement | None] = ()
) -> list[Answer]:
    """Drop the padding, and add the names or the text where the labels are known.

    A picture that was fitted on the CPU has a placement, which leads back to its own pixels.
    """
    count = len(outputs["mask" if steps.decode == "mask" else "labels"])
    return [
        _answer({name: array[index] for name, array in outputs.items()}, steps, placement)
        for index, placement in enumerate(placements or [None] * count)
    ]


def _answer(row: dict[str, np.ndarray], steps: Steps, placement: Placement | None) -> Answer:
    if steps.decode == "mask":
        return {"mask": mask_in_picture(row["mask"], placement) if placement else row["mask"]}
    kept: Arrays = {name: row[name] for name in ("boxes", "scores", "labels") if name in row}
    if "count" in row:
        kept = {name: array[: row["count"]] for name, array in kept.items()}
        kept["count"] = row["count"]
    if placement and "boxes" in kept:
        kept["boxes"] = clipped_to(boxes_in_picture(kept["boxes"], placement), placement.size)
    answer: Answer = dict(kept)
    if steps.labels:
        known = dict(enumerate(steps.labels))
        names = np.frompyfunc(lambda n: known.get(n, str(n)), 1, 1)(kept["labels"]).tolist()
        answer |= {"text": "".join(names)} if steps.decode == "text" else {"names": names}
    return answer


def boxes_in_picture(boxes: np.ndarray, placement: Placement) -> np.ndarray:
    """Bring corners (x1, y1, x2, y2) from the canvas's pixels to the picture's."""
    spans = placement[::-1] * 2
    starts = np.array([span.start for span in spans], np.float32)
    return (boxes - starts) * np.array([span.own / span.scaled for span in spans], np.float32)


def clipped_to(boxes: np.ndarray, size: Sequence[int]) -> np.ndarray:
    return boxes.clip(0, np.array([*size[::-1]] * 2, np.float32))


def mask_in_picture(mask: np.ndarray, placement: Placement) -> np.ndarray:
    """Give each pixel of the picture the value of the canvas's nearest one."""
    rows, columns = (on_the_canvas(span, np.arange(span.own)) for span in placement)
    return mask.take(rows, -2).take(columns, -1)
