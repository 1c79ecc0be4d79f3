"""The token that a language model puts after a text."""

from trtsmith.formats import processor as stated
from trtsmith.tasks.contract import Answer, Sample, Task
from trtsmith.tasks.data.text import tokenizer_of
from trtsmith.tasks.scores import probabilities, short


class NextToken(Task):
    name, metric, keeps_the_end = stated.NEXT_TOKEN, "top1", True

    def answer(self, sample: Sample) -> Answer | None:
        if not (sample.item and sample.item.tokens and "logits" in sample.outputs):
            return None
        logits = sample.outputs["logits"][-1]
        best, chances = int(logits.argmax()), probabilities(logits, "softmax")
        text = tokenizer_of(sample.processor.tokenizer).decode([best], skip_special_tokens=False)
        return {"next_token": text, "token_id": best, "score": short(chances[best])}


TASK = NextToken()
