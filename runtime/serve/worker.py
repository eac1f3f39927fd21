"""The one thread that runs the model, and the queue before it."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from sparkport.runtime.serve.answers import Json
from sparkport.runtime.serve.errors import Refusal


class Worker:
    def __init__(self, queue: int) -> None:
        """`queue` requests may wait while one runs."""
        self._queue, self._admitted = queue, 0
        self._thread = ThreadPoolExecutor(1, "model")
        self._turn = asyncio.Lock()
        self.requests = 0

    async def run(self, job: Callable[[], Generator[Json, None, None]]) -> AsyncGenerator[Json, None]:
        """What `job` yields. Closing this stops the job, and a slow reader does not hold it up."""
        if self._admitted > self._queue:
            message = f"The server is busy, and its queue of {self._queue} is full. Try again, or raise --queue."
            raise Refusal(429, message, "rate_limit_exceeded")
        self._admitted += 1
        try:
            await self._turn.acquire()
        except BaseException:  # its client left the queue
            self._admitted -= 1
            raise
        self.requests += 1
        loop, results, unwanted = asyncio.get_running_loop(), asyncio.Queue[Json | None](), threading.Event()

        def work() -> None:
            with closing(job()) as produced:
                for item in produced:
                    if unwanted.is_set():
                        return
                    loop.call_soon_threadsafe(results.put_nowait, item)

        def finished(_: object) -> None:
            self._admitted -= 1
            self._turn.release()
            results.put_nowait(None)

        running = loop.run_in_executor(self._thread, work)
        running.add_done_callback(finished)
        try:
            while (item := await results.get()) is not None:
                yield item
            running.result()
        finally:
            unwanted.set()

    def close(self) -> None:
        self._thread.shutdown()
