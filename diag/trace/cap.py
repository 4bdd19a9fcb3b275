"""Keeps a trace under a size. The file is rewritten beside itself and then replaced, so it is always readable."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from diag.trace.events import Event, Gap
from diag.trace.locking import mark_as_being_written
from diag.trace.reader import check_header, read_block
from diag.trace.thinning import MOST_CENSUSES, Thinning
from diag.trace.writer import TraceWriter

LEAST_CAP = 1 << 20
NEWEST_SHARE = 0.25  # of the cap, kept whole
FULLEST_SHARE = 0.75  # after a rewrite, so that the next is not at once
LEAST_BUFFERS_KEPT = 1000
FOR_SIZE, FOR_RANGE = "size", "steps"
TOO_MANY = "Too many buffers were alive for the trace's cap: the busiest lines keep a sample, so sizes are too low."
TOO_SMALL = "The trace went over its cap, since the holders of what is alive need more room."


class Cap:
    def __init__(self, writer: TraceWriter, most_bytes: int | None) -> None:
        self._writer = writer
        self._cap = self._limit = most_bytes or 0
        self._thins_all = False
        writer.before_block = self._make_room

    def thin_all(self) -> None:
        """Have all that is flushed by now thinned, before more is written."""
        self._thins_all = True

    def _make_room(self, coming: int) -> None:
        if (descriptor := self._writer.descriptor) is None:
            return
        if self._thins_all:
            self._thins_all = False
            self._rewrite(descriptor, FOR_RANGE, 0, coming)
        elif self._cap and os.fstat(descriptor).st_size + coming > self._limit:
            self._rewrite(descriptor, FOR_SIZE, int(NEWEST_SHARE * self._cap), coming)

    def _rewrite(self, descriptor: int, reason: str, newest: int, coming: int) -> None:
        output = self._writer.output
        draft = output.path.with_name(f".diag-{os.urandom(6).hex()}.tmp")
        with output.path.open("rb") as file:
            if not os.path.sameopenfile(file.fileno(), descriptor):
                raise OSError(0, "another file has taken its place")
            check_header(file, output.shown)
            size = os.fstat(descriptor).st_size
            thinning = Thinning(_older_events(file, output.shown, size - newest))
            room = FULLEST_SHARE * self._cap - (size - file.tell()) - coming if self._cap else float("inf")

            def write(events: Iterable[Event]) -> TraceWriter:
                writer = TraceWriter(dataclasses.replace(output, path=draft))
                try:
                    for event in (*events, thinning.mark(reason)):
                        writer.write(event)
                    writer.flush()
                except BaseException:
                    writer.close()
                    raise
                return writer

            try:
                self._take_over(_fitted(thinning, write, draft, room), file, descriptor)
            finally:
                draft.unlink(missing_ok=True)
        size = os.fstat(descriptor).st_size + coming
        if self._cap and size > self._cap and self._limit == self._cap:
            self._writer.write(Gap(TOO_SMALL))
        self._limit = self._cap if size <= self._cap else 2 * size

    def _take_over(self, draft: TraceWriter, rest: BinaryIO, descriptor: int) -> None:
        assert draft.descriptor is not None
        try:
            with open(draft.descriptor, "wb", closefd=False) as target:
                shutil.copyfileobj(rest, target)
            mark_as_being_written(draft.descriptor)
            shutil.copymode(self._writer.output.path, draft.output.path)
            draft.output.path.replace(self._writer.output.path)
            if self._writer.descriptor == descriptor:  # else it was closed, and the number may be the program's by now
                os.dup2(draft.descriptor, descriptor, inheritable=False)
        finally:
            draft.close()


def _older_events(file: BinaryIO, name: str, until: int) -> Iterator[Event]:
    """Those of each block that begins before a position. The file is left at the next block."""
    while file.tell() < until and (events := read_block(file, name)):
        yield from events


def _fitted(
    thinning: Thinning, write: Callable[[Iterable[Event]], TraceWriter], draft: Path, room: float
) -> TraceWriter:
    """The fullest choice that fits; or the least, which still has a census and a sample of the buffers."""
    censuses, buffers = MOST_CENSUSES, thinning.alive
    while True:
        warning = [Gap(TOO_MANY)] if buffers < thinning.alive and TOO_MANY not in thinning.gaps else []
        writer = write([*thinning.kept(censuses, buffers), *warning])
        if draft.stat().st_size <= room or (censuses == 1 and buffers <= LEAST_BUFFERS_KEPT):
            return writer
        writer.close()
        censuses, buffers = 1, buffers if censuses > 1 else max(buffers // 2, LEAST_BUFFERS_KEPT)
