"""A sample's vector."""

from trtsmith.formats import processor as stated
from trtsmith.tasks.contract import Answer, Sample, Task


class Embedding(Task):
    name, may_be_cut = stated.EMBEDDING, True

    def answer(self, sample: Sample) -> Answer:
        return {"embedding": sample.logits}

    def answers(self, samples: Sample) -> list[Answer]:
        """Each is a copy, so that one that is kept does not keep the others."""
        return [{"embedding": row.copy()} for row in samples.logits]


TASK = Embedding()
