"""Guess the next tokens from the text so far: what followed its last few tokens the time before."""

from collections.abc import Iterable

_LONGEST_MATCH = 4


class Drafter:
    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens: list[int] = []
        self._follower: dict[tuple[int, ...], int] = {}
        for token in tokens:
            self.add(token)

    def add(self, token: int) -> None:
        for size in range(1, min(_LONGEST_MATCH, len(self._tokens)) + 1):
            self._follower[tuple(self._tokens[-size:])] = token
        self._tokens.append(token)

    def draft(self, limit: int) -> list[int]:
        recent, draft = self._tokens[-_LONGEST_MATCH:], list[int]()
        while len(draft) < limit:
            matches = (self._follower.get(tuple(recent[-size:])) for size in range(_LONGEST_MATCH, 0, -1))
            token = next((match for match in matches if match is not None), None)
            if token is None:
                break
            draft.append(token)
            recent.append(token)
        return draft
