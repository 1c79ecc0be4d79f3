"""A sample's vector."""

from trtsmith.formats import processor as stated
from trtsmith.tasks.contract import Answer, Sample, Task


class Embedding(Task):
    name, may_be_cut = stated.EMBEDDING, True

    def answer(self, sample: Sample) -> Answer:
        return {"embedding": sample.logits}


TASK = Embedding()
