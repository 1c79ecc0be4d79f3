"""The likeliest stretch of a context that answers a question, widened to whole words."""

from collections.abc import Sequence

import numpy as np

from trtsmith.formats import processor as stated
from trtsmith.tasks.contract import Answer, Sample, Task
from trtsmith.tasks.scores import probabilities, short

_LONGEST_ANSWER = 15  # Tokens, as in transformers' pipeline.
_ENDS = ("start_logits", "end_logits")


class Span(Task):
    name, takes_pairs, has_windows = stated.SPAN, True, True
    metric, scores = "top1", _ENDS

    def answer(self, sample: Sample) -> Answer | None:
        if not ((item := sample.item) and item.tokens and sample.outputs.keys() >= {*_ENDS}):
            return None
        tokens = item.tokens
        if not (context := [index for index, side in enumerate(tokens.sequence_ids) if side == 1]):
            return {"answer": "", "score": 0.0, "start": 0, "end": 0}
        # The first token stands for no answer. It takes its share, but is never chosen.
        odds = [probabilities(sample.outputs[n][[0, *context]], "softmax")[1:] for n in _ENDS]
        scores = np.tril(np.triu(np.outer(*odds)), _LONGEST_ANSWER - 1)
        first, last = (context[index] for index in np.unravel_index(scores.argmax(), scores.shape))
        start = tokens.word_to_chars(tokens.word_ids[first], 1)[0]
        end = tokens.word_to_chars(tokens.word_ids[last], 1)[1]
        answer = item.texts[1][start:end]
        return {"answer": answer, "score": short(scores.max()), "start": start, "end": end}

    def joined(self, windows: Sequence[Answer]) -> Answer:
        return max(windows, key=lambda each: each["score"])


TASK = Span()
