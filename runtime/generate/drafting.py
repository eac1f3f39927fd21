"""Guess a tree of next tokens, from the bundle's table and from the text so far."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.generate.draft_table import Context, DraftTable, Followers, likeliest

# For each n-gram length: how often a context must be seen to count for as much as all the shorter ones together.
BACKOFF_COUNTS = {0: 20.0, 1: 6.0, 2: 3.0, 3: 3.0, 5: 1.5, 8: 1.0}
_LONGEST = max(BACKOFF_COUNTS)
_PROMPT_TOKENS = 4096
# A guess with less chance than this seldom makes the tree, and leaving it out early spares most of the work.
_HOPELESS = 0.002


class Tree(NamedTuple):
    """A tree of guesses.

    Token i follows the earlier token `parents[i]`. The root is the text's last, with parent -1.
    """

    tokens: list[int]
    parents: list[int]


class Drafter:
    """An n-gram drafter. It learns for one answer only, so that earlier requests do not change its guesses."""

    def __init__(self, table: DraftTable, prompt: Sequence[int]) -> None:
        self._stored, self._learnt = table, DraftTable(BACKOFF_COUNTS)
        self._learnt.learn_text(prompt[-_PROMPT_TOKENS:])
        self._learnt.prune(self._learnt.rows)
        self._recent: Context = tuple(prompt[-_LONGEST:])

    def add(self, token: int, logits: Array) -> None:
        """Learn from the text's next token, and from the logits that it was chosen from."""
        recent = self._recent
        self._learnt.learn(recent, likeliest(logits))
        self._learnt.prune(recent[len(recent) - size :] for size in BACKOFF_COUNTS if size <= len(recent))
        self._recent = (*recent, token)[-_LONGEST:]

    def draft(self, size: int, chain: bool = False) -> Tree:
        """Return up to `size` tokens of the likeliest paths from the last on. A recurrent state needs a `chain`."""
        tree, frontier = Tree([], []), [(-1.0, -1, self._recent[-1], self._recent[:-1])]
        while frontier and len(tree.tokens) < size:
            negated, parent, token, before = heapq.heappop(frontier)
            row, recent = len(tree.tokens), (*before, token)[-_LONGEST:]
            tree.tokens.append(token)
            tree.parents.append(parent)
            frontier = [] if chain else frontier
            for follower, chance in self._followers(recent, -negated).items():
                heapq.heappush(frontier, (-chance, row, follower, recent))
        return tree

    def _followers(self, recent: Context, chance: float) -> Followers:
        """Share a path's `chance` among its next tokens, backing off from longer n-grams to shorter ones."""
        matches = []
        for size, backoff in BACKOFF_COUNTS.items():
            context = recent[len(recent) - size :]
            stored, learnt = self._stored.rows.get(context), self._learnt.rows.get(context)
            if size > len(recent) or not (stored or learnt):
                break
            matches.append((backoff, stored or (0, {}), learnt or (0, {})))
        mixed = Followers()
        for backoff, (stored_times, stored_followers), (learnt_times, learnt_followers) in reversed(matches):
            each = chance / (stored_times + learnt_times + backoff)
            for followers in (stored_followers, learnt_followers):
                for token, times in followers.items():
                    if each * times < _HOPELESS:
                        break
                    mixed[token] = mixed.get(token, 0) + each * times
            chance = each * backoff
        return mixed
