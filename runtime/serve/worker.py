"""The one thread that runs the model, and the queue before it. It loads the model again if its back end dies."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from sparkport.runtime.errors import BackendError, SparkportError, explained
from sparkport.runtime.generate.language_model import LanguageModel
from sparkport.runtime.progress import note
from sparkport.runtime.serve.answers import Json
from sparkport.runtime.serve.errors import Refusal

DOWN = "The model's back end is down, and is being started again. Try later; the server's log has the cause."
_HEALTH_SECONDS = 5


class Worker:
    def __init__(self, load: Callable[[], LanguageModel], queue: int) -> None:
        """Load the model. Up to `queue` requests may wait while one runs."""
        self.model, self._load, self._up = load(), load, True
        self._check: asyncio.Future[None] | None = None
        self._queue, self._admitted = queue, 0
        self._thread = ThreadPoolExecutor(1, "model")
        self._lock = asyncio.Lock()
        self.requests = 0

    async def run(self, job: Callable[[LanguageModel], Generator[Json, None, None]]) -> AsyncGenerator[Json, None]:
        """Yield what `job` yields. Closing this stops the job, and a slow reader does not hold it up."""
        if self._admitted > self._queue:
            message = f"The server is busy, and its queue of {self._queue} is full. Try again, or raise --queue."
            raise Refusal(429, message, "rate_limit_exceeded")
        self._admitted += 1
        try:
            await self._lock.acquire()
        except BaseException:  # its client left the queue
            self._admitted -= 1
            raise
        self.requests += 1
        loop, results, unwanted = asyncio.get_running_loop(), asyncio.Queue[Json | None](), threading.Event()

        def work() -> None:
            self._revive()
            if not self._up:
                raise Refusal(503, DOWN)
            with closing(job(self.model)) as produced:
                for item in produced:
                    if unwanted.is_set():
                        return
                    loop.call_soon_threadsafe(results.put_nowait, item)

        def finished(done: asyncio.Future[None]) -> None:
            if not done.cancelled() and isinstance(done.exception(), BackendError):
                self._up = False
            self._admitted -= 1
            self._lock.release()
            results.put_nowait(None)

        running = loop.run_in_executor(self._thread, work)
        running.add_done_callback(finished)
        try:
            while (item := await results.get()) is not None:
                yield item
                await asyncio.sleep(0)  # a backlog would otherwise keep the loop from all other connections
            running.result()
        finally:
            unwanted.set()

    async def healthy(self) -> bool:
        """Return whether the back end works. An idle one is asked; a busy one is judged by its requests."""
        if not self._admitted and (self._check is None or self._check.done()):
            self._check = asyncio.get_running_loop().run_in_executor(self._thread, self._revive)
        late = self._check and (await asyncio.wait([self._check], timeout=_HEALTH_SECONDS))[1]
        return self._up and not late

    def close(self) -> None:
        self._thread.shutdown()
        self.model.close()

    def _revive(self) -> None:
        with suppress(BackendError):
            if self._up:
                return self.model.check_ready()
        self._up = False
        note("The back end has failed. Starting it again.")
        try:
            with explained():
                self.model.close()
                self.model, self._up = self._load(), True
        except SparkportError as error:
            note(f"error: {error}")
        return None
