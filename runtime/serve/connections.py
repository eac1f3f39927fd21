"""uvicorn's connections, with a limit on how long they wait for a client and on how many there are."""

import asyncio
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

CLIENT_SECONDS = 30
MAX_WAITING = 128
_SECONDS_TO_FINISH = 2


class Connection(H11Protocol):
    """A connection whose client must send its whole request in time, and must take what is written to it in time."""

    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any byte that the client has not taken pauses the writing
        self._watch()

    def handle_events(self) -> None:
        super().handle_events()
        self._watch()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._watch()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_SECONDS_TO_FINISH, self.transport.abort)

    def _watch(self) -> None:
        """Run the timer while the server waits for the client. If too many clients are awaited, drop the slowest."""
        reading = self.conn.their_state in (h11.IDLE, h11.SEND_BODY)
        if self not in self.connections or not (reading or self.flow.write_paused):
            self._stop_clock()
        elif not self._deadline:
            self._deadline = self.loop.call_later(CLIENT_SECONDS, self._drop)
            waiting = {c: c._deadline.when() for c in self.connections if isinstance(c, Connection) and c._deadline}
            if len(waiting) > MAX_WAITING:
                min(waiting, key=waiting.__getitem__)._drop()

    def _drop(self) -> None:
        self._stop_clock()
        self.transport.abort()

    def _stop_clock(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline = None
