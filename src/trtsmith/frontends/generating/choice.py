"""Chooses the next token in the graph, under the rules that `generate` applies to the scores."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.nn import Buffer

from trtsmith.formats.generation import FREE, LANGUAGE, MOST_CANDIDATES, Generation

Tensors = Mapping[str, torch.Tensor]

_BANNED = -1e30
_BROKEN = 1e30  # Takes the place of a score that is not finite, and so wins.
_BLOCK = 128  # Scores that are reduced at a time. A whole row would keep one multiprocessor busy.
_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread evenly from 0 to 1.


class Choice(torch.nn.Module):
    """The numbers that describe the rows come as columns. A reshape would slow RTX's kernel."""

    def __init__(self, generation: Generation, settings: Any) -> None:
        """`settings` is the model's `GenerationConfig`."""
        super().__init__()
        self._own, self._words = generation, (words := generation.words)
        self._penalty = generation.repetition_penalty
        self._ngram = settings.no_repeat_ngram_size or 0
        self.ids = Buffer(torch.arange(words + -words % _BLOCK)[None])
        self.places = Buffer(torch.arange(generation.places)[None])
        self.never = self._among([*(settings.suppress_tokens or ()), *self.ids[0, words:].tolist()])
        self.not_first = self._among(settings.begin_suppress_tokens or ())
        self.ends = self._among(generation.ends)
        self.languages = self._among(
            generation.speech.languages.values() if generation.speech else ()
        )

    def _among(self, tokens: Iterable[int]) -> torch.Tensor:
        return Buffer(torch.isin(self.ids, torch.tensor(list(tokens), dtype=torch.long)))

    @property
    def reads_padding(self) -> bool:
        return self._own.start is None and bool(self._penalty != 1 or self._ngram)

    def forward(
        self, logits: torch.Tensor, tokens: torch.Tensor, place: torch.Tensor, given: Tensors
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the token for this place, and whether the logits are not finite."""
        here, drawn = tokens.gather(1, place), given["drawn"]
        scores = self.scores(logits, tokens, place, given)
        if self._own.speech:
            spoken = torch.where(self.languages, logits, _BANNED)
            scores = torch.where(here == LANGUAGE, spoken, scores)
        best, likeliest = _best(torch.where(logits.abs() < _BROKEN, scores, _BROKEN))
        here = torch.where(here == FREE, drawn, here)
        token = torch.where(here < 0, likeliest, here)
        return token.clamp(0, self._words - 1), (best > _BROKEN / 2).long()

    def scores(
        self, logits: torch.Tensor, tokens: torch.Tensor, place: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        begin = given["begin"]
        scores = self._without_repeats(logits, tokens, place, given)
        banned = self.never | (self.not_first & (place == begin))
        banned = banned | (self.ends & (place < given["earliest_end"]))
        scores = torch.where(banned, _BANNED, scores)
        if self._own.speech:
            timed = given["timed"] > 0
            scores = torch.where(timed, self._with_stamps(scores, tokens, place, begin), scores)
        return scores

    def _without_repeats(
        self, scores: torch.Tensor, tokens: torch.Tensor, place: torch.Tensor, given: Tensors
    ) -> torch.Tensor:
        first = given.get("padding", 0)
        if self._penalty != 1:
            seen = self._marked(tokens, (self.places >= first) & (self.places < place))
            lowered = torch.where(scores < 0, scores * self._penalty, scores / self._penalty)
            scores = torch.where(seen, lowered, scores)
        if self._ngram:
            repeats = (self.places >= first + self._ngram - 1) & (self.places < place)
            for back in range(1, self._ngram):
                earlier = torch.cat([tokens[:, :back], tokens[:, :-back]], 1)
                repeats = repeats & (earlier == _before(tokens, place, back))
            scores = torch.where(self._marked(tokens, repeats), _BANNED, scores)
        return scores

    def _marked(self, tokens: torch.Tensor, which: torch.Tensor) -> torch.Tensor:
        """Tell for each word whether it is among those tokens. The others go to a spare column."""
        spare = self.ids.shape[1]
        columns = torch.where(which, tokens.clamp(0, self._words - 1), spare)
        # TensorRT scatters no more values than there are columns.
        marks = tokens.new_zeros(len(tokens), max(spare + 1, tokens.shape[1]), dtype=torch.float32)
        return marks.scatter(1, columns, marks.new_ones(columns.shape))[:, :spare] > 0

    def _with_stamps(
        self, scores: torch.Tensor, tokens: torch.Tensor, place: torch.Tensor, begin: torch.Tensor
    ) -> torch.Tensor:
        """Timestamps come in pairs and rise. One is due when together they outweigh each word."""
        speech = self._own.speech
        assert speech is not None
        zero, count = speech.no_timestamps + 1, place - begin
        is_stamp = self.ids >= zero
        after_one = (count >= 1) & (_before(tokens, place, 1) >= zero)
        after_two = (count < 2) | (_before(tokens, place, 2) >= zero)
        closes = after_one & ~after_two
        written = (self.places >= begin) & (self.places < place)
        latest = torch.where(written, tokens, 0).amax(1, keepdim=True)
        banned = (self.ids == speech.no_timestamps) | (is_stamp & after_one & after_two)
        banned = banned | (closes & (self.ids < self._own.ends[0]))
        banned = banned | (is_stamp & (self.ids < torch.where(closes, latest, latest + 1)))
        opens = is_stamp
        if speech.latest_first_stamp is not None:
            opens = is_stamp & (self.ids <= zero + speech.latest_first_stamp)
        scores = torch.where(banned | ((count == 0) & ~opens), _BANNED, scores)
        best = _in_blocks(torch.where(is_stamp, _BANNED, scores)).amax(2).amax(1, keepdim=True)
        is_due = (scores[:, zero:] - best).clamp(-80, 1).exp().sum(1, keepdim=True) > 1
        return torch.where(is_due & ~is_stamp, _BANNED, scores)


class Draw(torch.nn.Module):
    """Samples the next token. It is a part by itself, so that a greedy step sorts nothing."""

    def __init__(self, choice: Choice) -> None:
        super().__init__()
        self.choice, self.spread = choice, Buffer((choice.ids.double() * _GOLDEN % 1).float())

    def forward(self, state: Tensors, given: Tensors) -> dict[str, dict[str, torch.Tensor]]:
        place = state["place"].clamp(0, self.choice.places.shape[1] - 1)
        scores = self.choice.scores(state["logits"], state["tokens"], place, given)
        drawn = self._sampled(scores, given["sampling"], given["draws"].gather(1, place))
        return {"given": {"drawn": drawn}}

    def _sampled(self, scores: torch.Tensor, how: torch.Tensor, draw: torch.Tensor) -> torch.Tensor:
        """Draw a score, and then one of the words that have it. A temperature of 0 draws none."""
        temperature, top_k, top_p = how.split(1, 1)
        best = scores.topk(count := min(MOST_CANDIDATES, scores.shape[1])).values
        ranks = torch.arange(count, device=best.device)[None]
        weights = ((best - best[:, :1]).clamp(min=-1e6) / temperature.clamp(min=1e-6)).exp()
        weights = torch.where((ranks == 0) | (ranks.float() < top_k), weights, 0)
        sums = weights.cumsum(1)
        weights = torch.where((ranks == 0) | (sums - weights < top_p * sums[:, -1:]), weights, 0)
        sums = weights.cumsum(1)
        rank = (sums < draw.clamp(0, 1) * sums[:, -1:]).long().sum(1, keepdim=True)
        turn = self.spread + draw * 4096
        alike = torch.where(scores == best.gather(1, rank), turn - turn.floor(), -1)
        return torch.where(temperature > 0, _best(alike)[1], FREE)


def in_whole_blocks(logits: torch.Tensor) -> torch.Tensor:
    """Between steps, each row ends with zeros, so TensorRT reads several values at once."""
    return torch.nn.functional.pad(logits, (0, -logits.shape[1] % _BLOCK))


def _in_blocks(scores: torch.Tensor) -> torch.Tensor:
    return scores.reshape(len(scores), -1, _BLOCK)


def _best(scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each row's highest score, and the first word that has it."""
    blocks = _in_blocks(scores)
    words = torch.arange(blocks[0].numel(), device=scores.device).reshape(-1, _BLOCK).float()
    highest, none = blocks.amax(2), float(words.numel())
    firsts = torch.where(blocks == highest[:, :, None], words, none).amin(2)
    best = highest.amax(1, keepdim=True)
    return best, torch.where(highest == best, firsts, none).amin(1, keepdim=True).long()


def _before(tokens: torch.Tensor, place: torch.Tensor, back: int) -> torch.Tensor:
    return tokens.gather(1, (place - back).clamp(min=0))
