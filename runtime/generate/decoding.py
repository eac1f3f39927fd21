"""The loop that makes tokens: fill the cache with the prompt, then check a tree of guesses in each pass."""

import time
from collections.abc import Generator, Sequence
from functools import cached_property

from sparkport.runtime.backends.base import Backend
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.engine.session import Session, open_session
from sparkport.runtime.generate.draft_table import DraftTable
from sparkport.runtime.generate.drafting import Drafter, Tree
from sparkport.runtime.generate.lease import Lease
from sparkport.runtime.generate.prefixes import PrefixCache
from sparkport.runtime.generate.sampling import Score, score
from sparkport.runtime.generate.task import Chosen, Task


class Decoder:
    """One cache, which any number of threads may use."""

    def __init__(self, bundle: Bundle, backend: Backend, lease: Lease) -> None:
        self._bundle, self._lease, engine = bundle, lease, backend.engine(bundle)
        self._cache = PrefixCache(open_session(bundle, engine), engine)

    def logits(self, tokens: Sequence[int], prefill: bool) -> Array:
        with self._lease.alone():
            self._cache.rewind_to(())
            return self._session.extend(tokens, "all", prefill)

    def scores(self, tokens: Sequence[int], top: int) -> list[Score]:
        """Score each token after the first, holding one chunk's logits at a time."""
        scores, chunk = list[Score](), self._bundle.settings.chunk or 64
        with self._lease.alone():
            self._cache.rewind_to(())
            for at in range(0, len(tokens) - 1, chunk):
                following = tokens[at + 1 : at + 1 + chunk]
                rows = self._session.extend(tokens[at : at + len(following)], "all")
                scores += [score(row, token, top) for row, token in zip(rows, following, strict=True)]
        return scores

    def run(self, task: Task) -> Generator[Chosen, None, None]:
        report, text = task.report, list(task.prompt)
        try:
            with self._lease.step(task):
                started = time.perf_counter()
                logits = self._prefill(task)
                fresh = [(task.pick(logits), logits)]
                report.prefill_seconds = time.perf_counter() - started
                drafter = Drafter(self.table, text) if task.speculate and self._bundle.settings.draft else None
            while True:
                for count, (token, logits) in enumerate(fresh, 1):
                    text.append(token)
                    report.tokens.append(token)
                    if count == len(fresh) and (finish := task.finish(token, len(report.tokens))):
                        report.finish = finish
                        self._lease.end(task)  # nothing obliges the caller to ask for more
                    yield token, logits
                if report.finish:
                    return
                with self._lease.step(task):
                    started = time.perf_counter()
                    if self._session.tokens != text[:-1]:  # another call came between
                        self._cache.rewind_to(text[:-1], task.settled or len(task.prompt))
                        self._session.extend(text[len(self._session.tokens) : -1], "none")
                    fresh = self._advance(task, drafter, fresh)
                    report.decode_seconds += time.perf_counter() - started
        finally:
            self._lease.end(task)

    @cached_property
    def table(self) -> DraftTable:
        return DraftTable.of(self._bundle)

    @property
    def _session(self) -> Session:
        return self._cache.session

    def _prefill(self, task: Task) -> Array:
        self._cache.rewind_to(task.prompt[:-1], task.settled or len(task.prompt))
        session, prompt = self._session, task.prompt
        task.report.reused_tokens = len(session.tokens)
        # A template may rewrite the last turn later, and a window that has moved on cannot be taken back.
        if set(self._bundle.spec.kinds) != {"full"} and len(session.tokens) < task.settled < len(prompt):
            session.extend(prompt[len(session.tokens) : task.settled], "none")
            session.mark()
        [logits] = session.extend(prompt[len(session.tokens) :])
        return logits

    def _advance(self, task: Task, drafter: Drafter | None, latest: list[Chosen]) -> list[Chosen]:
        """Run one pass. Each token is chosen as if there were no draft, which only decides how far the pass gets."""
        session, report, tree = self._session, task.report, Tree([latest[-1][0]], [-1])
        if drafter:
            for token, logits in latest:
                drafter.add(token, logits)
            tree = drafter.draft(session.room, chain=self._bundle.spec.hybrid)
        drafted = len(tree.tokens) > 1
        session.check(tree.tokens, tree.parents if drafted else None)
        children = {edge: row for row, edge in enumerate(zip(tree.parents, tree.tokens, strict=True))}
        path, fresh = [0], list[Chosen]()
        while True:
            logits = session.row(path[-1])
            token = task.pick(logits)
            fresh.append((token, logits))
            if (path[-1], token) not in children or task.finish(token, len(report.tokens) + len(fresh)):
                break
            path.append(children[path[-1], token])
        session.accept(path)
        report.draft_passes += drafted
        report.decode_passes += not drafted
        return fresh
