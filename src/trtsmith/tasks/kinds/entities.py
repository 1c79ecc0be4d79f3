"""The tokens of a text that have a label, with their places in it."""

from trtsmith.formats import processor as stated
from trtsmith.tasks.contract import Answer, Sample, Task
from trtsmith.tasks.scores import probabilities, short

_OUTSIDE = "O"  # The label of a token that is no part of an entity.


class Entities(Task):
    name, metric = stated.TOKEN_CLASSES, "top1"

    def answer(self, sample: Sample) -> Answer | None:
        if not ((item := sample.item) and item.tokens and "logits" in sample.outputs):
            return None
        tokens, chances, entities = item.tokens, probabilities(sample.logits, "softmax"), []
        for scores, side, (start, end) in zip(
            chances, tokens.sequence_ids, tokens.offsets, strict=True
        ):
            if side is not None and (label := sample.label(int(scores.argmax()))) != _OUTSIDE:
                found = {"word": item.texts[side][start:end], "label": label}
                entities.append(found | {"score": short(scores.max()), "start": start, "end": end})
        return {"entities": entities}


TASK = Entities()
