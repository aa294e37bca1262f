"""What an engine's lookup would draft at every token of some replies. `Lookup` holds each engine's rule."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from specplan.engines.engine import Lookup
from specplan.validation.acceptance_report import SURVEY_DEPTH
from specplan.validation.replies.steps import LENGTHS, Drafts, Mask, ahead, chain, leading
from specplan.validation.replies.tokens import Ints, Tokens

_DEPTHS = np.arange(SURVEY_DEPTH)
_NONE = -1
"""No token: between two texts, and after the end of a draft."""


def look_up(rules: Sequence[Lookup], replies: Sequence[Tokens]) -> Iterator[Drafts]:
    """`rules` are those of lengths 1, 2, ... The replies come one after another, as on one server."""
    if rules[0].shared == "trie":
        yield from _from_trie(rules[0], replies)
        return
    corpus = _Corpus() if rules[0].shared else None
    for reply in replies:
        tables = {rule: _drafts(rule, reply, corpus) for rule in set(rules)}
        by_length = [[table[row] for table in tables[rule]] for row, rule in enumerate(rules)]
        yield Drafts(*np.stack(by_length, axis=1))


def _matches(ids: Ints, asking: Mask, rule: Lookup) -> Iterator[tuple[int, Ints, Ints]]:
    """For each length: the places whose last so many tokens occurred before, and where that copy goes on.

    Places are kept sorted into groups that end alike. Each length splits the groups by one more token, and
    drops those in which no place is asking, so that a long prompt costs little.
    """
    places = np.flatnonzero(np.isin(ids[:-1], ids[np.flatnonzero(asking) - 1])) + 1
    groups = np.zeros_like(places)
    for length in range(1, rule.match.stop):
        keys = (groups << 32) + np.where(places >= length, ids[places - length], -2)
        order = keys.argsort(kind="stable")
        places, keys = places[order], keys[order]
        is_first = np.concatenate([[True], keys[1:] != keys[:-1]])[: len(keys)]
        groups, firsts = is_first.cumsum() - 1, np.flatnonzero(is_first)
        found = np.flatnonzero(asking[places] & ~is_first)
        if not len(found):
            return
        earlier = found - 1 if rule.latest else firsts[groups[found]]
        if rule.hides_last_token:
            earlier -= places[earlier] == places[found] - 1
        if length in rule.match:
            usable = earlier >= firsts[groups[found]]
            yield length, places[found[usable]], places[earlier[usable]]
        wanted = np.zeros(len(firsts), bool)
        wanted[groups[found]] = True
        kept = wanted[groups]
        places, groups = places[kept], groups[kept]


def _drafts(rule: Lookup, reply: Tokens, corpus: "_Corpus | None") -> Drafts:
    ids, first = reply.ids, reply.start + 1
    places = np.arange(first, len(ids))
    matched, sources = np.zeros_like(places), places.copy()
    for length, found, source in _matches(ids, np.arange(len(ids)) >= first, rule):
        matched[found - first], sources[found - first] = length, source
    room = (places - sources - rule.hides_last_token)[:, None]
    room[room < rule.shortest_draft] = 0
    if rule.past_the_end == "repeat":
        copy = np.where(room > 0, ids[sources[:, None] + _DEPTHS % room.clip(1)], _NONE)
    else:
        copy = np.where(room > _DEPTHS, ahead(ids, _NONE)[sources], _NONE)
    truth = ahead(ids, -2)[places]
    filler = ids[places - 1, None] if rule.past_the_end == "last token" else np.full((len(places), 1), _NONE)

    def judged(draft: Any, at: Any) -> tuple[Any, Any]:
        right = np.where(draft == _NONE, filler[at], draft) == truth[at]
        return leading(draft != _NONE), leading(right)

    drafts = chain(*judged(copy, slice(None)))
    if corpus:
        at, lengths, chains, best = corpus.propose(ids, places, matched, rule.match[-1])
        drafted, run = judged(chains, at)
        rows, columns = np.nonzero(lengths[best] > matched[at[best]])  # a tie goes to the request's own text
        chosen = best[rows, columns]
        drafts.drafted[rows, at[chosen]] = np.minimum(drafted[chosen], rows + 1)
        drafts.accepted[rows, at[chosen]] = np.minimum(run[chosen], rows + 1)
        corpus.add(ids[max(reply.start - _Corpus.PROMPT_TOKENS, 0) :])
    return drafts


class _Corpus:
    """Earlier replies, as vLLM's suffix decoding keeps them: the last million tokens.

    The last 4 and the last 2 tokens each lead to up to 8 occurrences, from as many replies. For each length
    of match, those that reach it vote on a draft token by token. The draft with the most votes wins.
    """

    PROMPT_TOKENS = 3
    _TOKENS, _BUCKETS, _SLOTS, _KEYS = 2**20, 2**18, 8, (4, 2)

    def __init__(self) -> None:
        self._ring = np.full(self._TOKENS, _NONE)
        self._index = np.zeros((len(self._KEYS), self._BUCKETS, self._SLOTS), np.int32)  # 0 is empty
        self._written, self._replies = 1, 0

    def _buckets(self, ids: Ints, places: Ints, key: int) -> Ints:
        mixed = np.zeros_like(places)
        for back in range(1, key + 1):
            mixed = (mixed ^ ids[(places - back).clip(0)]) * 0x2545F4914F6CDD1D
        return (mixed >> 40) % self._BUCKETS

    def add(self, ids: Ints) -> None:
        self._ring[(self._written + np.arange(len(ids) + 1)) % self._TOKENS] = np.append(ids, _NONE)
        for index, key in zip(self._index, self._KEYS, strict=True):
            places = np.arange(key, len(ids))
            index[self._buckets(ids, places, key), self._replies % self._SLOTS] = self._written + places
        self._written, self._replies = self._written + len(ids) + 1, self._replies + 1

    def propose(self, ids: Ints, places: Ints, matched: Ints, longest: int) -> tuple[Ints, Ints, Ints, Ints]:
        """Drafts for the places at which the corpus matches more than `matched` tokens.

        Gives each draft's place (as an index), match and tokens, and [length, place] the draft that wins.
        """
        pairs = zip(self._index, self._KEYS, strict=True)
        ends = np.hstack([index[self._buckets(ids, places, key)] for index, key in pairs])
        lengths, needed = np.zeros_like(ends), np.repeat(self._KEYS, self._SLOTS)
        rows, slots = np.nonzero(ends > max(self._written - self._TOKENS + longest, 0))
        for back in range(1, longest + 1):
            before = np.where(places[rows] >= back, ids[(places[rows] - back).clip(0)], -2)
            same = self._ring[(ends[rows, slots] - back) % self._TOKENS] == before
            rows, slots = rows[same], slots[same]
            lengths[rows, slots] = back
        lengths[lengths < needed] = 0
        order = np.lexsort((-lengths, -ends))  # the newest first
        ends, lengths = np.take_along_axis(ends, order, 1), np.take_along_axis(lengths, order, 1)
        lengths[:, 1:][ends[:, 1:] == ends[:, :-1]] = 0  # both keys may lead to one occurrence
        lengths[lengths.max(1) <= matched] = 0

        present = np.zeros((len(places), longest + 1), bool)
        present[np.arange(len(places))[:, None], lengths] = True
        at, shorter = np.nonzero(present[:, :0:-1])  # at each place, the longest match first
        chains, scores = self._vote(ends[at], lengths[at] >= longest - shorter[:, None])
        by_score = [np.lexsort((-score, at)) for score in scores]
        winners = np.flatnonzero(np.diff(at, prepend=-1))
        return at, longest - shorter, chains, np.array([order[winners] for order in by_score])

    def _vote(self, ends: Any, voting: Mask) -> tuple[Ints, Any]:
        """Each row's draft, and [length, row] its votes for each of those that began to vote."""
        chains, votes = np.full((len(ends), SURVEY_DEPTH), _NONE), np.zeros((SURVEY_DEPTH, len(ends)))
        voters, rows = voting.sum(1), np.arange(len(ends))
        for depth in _DEPTHS:
            tokens = self._ring[(ends + depth) % self._TOKENS]
            voting = voting & (tokens != _NONE)
            choice = tokens[rows, voting.argmax(1)]
            split = np.flatnonzero((voting & (tokens != choice[:, None])).any(1))
            counts = ((tokens[split, :, None] == tokens[split, None]) & voting[split, None]).sum(2)
            choice[split] = tokens[split, (counts * voting[split]).argmax(1)]
            voting = voting & (tokens == choice[:, None])
            votes[depth] = voting.sum(1)
            chains[:, depth] = np.where(votes[depth], choice, _NONE)
        return chains, votes.cumsum(0) / voters


def _from_trie(rule: Lookup, replies: Sequence[Tokens]) -> Iterator[Drafts]:
    """SGLang's rule. All requests share a trie, which is one token deeper than the longest match.

    From the longest match down, each adds its latest continuation to a tree, until that has enough tokens.
    """
    unseen = [max(reply.start - (rule.prompt_tokens or reply.start), 0) for reply in replies]
    texts = [Tokens(ids[skip:], start - skip) for (ids, start), skip in zip(replies, unseen, strict=True)]
    ids = np.concatenate([np.append(text.ids, _NONE) for text in texts])
    asking = np.concatenate([np.append(np.arange(len(one.ids)) > one.start, False) for one in texts])
    row_of, places = asking.cumsum() - 1, np.flatnonzero(asking)
    sources = np.zeros((len(places), rule.match.stop), np.int32)  # [place, length]; 0 for no match
    for length, found, source in _matches(ids, asking, rule):
        sources[row_of[found], length] = source
    tokens, done = ids.tolist(), 0
    for text in texts:
        rows = slice(done, done := done + len(text.ids) - text.start - 1)
        pairs = zip(places[rows].tolist(), sources[rows].tolist(), strict=True)
        trees = np.array([_grow(tokens, place, found) for place, found in pairs], np.int8)
        yield Drafts(np.minimum(trees[:, 0], LENGTHS), (trees[:, 1:] <= LENGTHS[:, None]).sum(2, np.int8))


def _grow(tokens: list[int], place: int, sources: list[int]) -> list[int]:
    """The size of the tree at `place`, then the size at which it came to hold each of the right tokens."""
    tree: dict[tuple[int, int], int] = {}
    depth = len(sources)
    for length in range(depth - 1, 0, -1):
        source = sources[length]
        if not source or (length > 1 and sources[length - 1] == source):  # that one copies further
            continue
        node = 0
        for token in tokens[source : min(source + depth - length, place)]:
            if token == _NONE:
                break
            node = tree.setdefault((node, token), len(tree) + 1)
        if len(tree) >= SURVEY_DEPTH:
            break
    sizes: list[int] = []
    node = 0
    while len(sizes) < SURVEY_DEPTH and (node := tree.get((node, tokens[place + len(sizes)]), 0)):
        sizes.append(node)
    return [len(tree), *sizes, *[SURVEY_DEPTH + 1] * (SURVEY_DEPTH - len(sizes))]
