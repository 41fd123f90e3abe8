"""Runs tasks in processes of their own, which report through this one and do not outlive it."""

import logging
import os
import signal
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack, contextmanager, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe, wait
from threading import Thread
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from fastdil.workflow.reporting import InputError, console, log, with_progress

Place = TypeVar("Place")
Result = TypeVar("Result")

_POLL_SECONDS = 0.05


def run_titled(title: str, task: Callable[[Place], Result], place: Place) -> Result:
    """Puts `title` before the task's lines of progress, and before its error."""

    def add_title(record: logging.LogRecord) -> bool:
        if title and record.levelno < logging.WARNING:
            record.msg, record.args = f"{title}: {record.getMessage()}", None
        return True

    log.filters.insert(0, add_title)  # a fold's title goes on first, and so ends up after its run's
    try:
        return task(place)
    except InputError as error:
        raise type(error)(f"{title}: {error}" if title else error) from None
    finally:
        log.removeFilter(add_title)


def side_by_side(tasks: Mapping[str, Callable[[Place], Result]], places: Sequence[Place]) -> list[Result]:
    """Each place gets a process, which takes the next task when it is free. An error stops them all."""
    with ExitStack() as stack:
        executors, connections = zip(*(stack.enter_context(_worker()) for _ in places), strict=True)
        waiting, idle, results = deque(tasks), deque(range(len(places))), {}
        running: dict[Future[Result], tuple[str, int]] = {}
        for _ in with_progress(list(tasks), "side by side"):
            while waiting and idle:
                title, index = waiting.popleft(), idle.popleft()
                running[executors[index].submit(run_titled, title, tasks[title], places[index])] = (
                    title,
                    index,
                )
            done = _next_done(running, connections)
            title, index = running.pop(done)
            if isinstance(done.exception(), BrokenExecutor):
                raise InputError(
                    f"{title}: its process was killed, perhaps for lack of memory; "
                    "continue with --resume and fewer --jobs"
                )
            results[title] = done.result()
            idle.append(index)
    return [results[title] for title in tasks]


def _next_done(running: Collection[Future[Result]], connections: Sequence[Connection]) -> Future[Result]:
    """Passes on what the processes log until a task has ended, and its last line has been passed on too."""
    while True:
        done = next(filter(Future.done, running), None)
        ready = wait(connections, 0 if done else _POLL_SECONDS)
        if done and not ready:
            return done
        for connection in ready:
            log.handle(cast(Connection, connection).recv())


@contextmanager
def _worker() -> Iterator[tuple[Any, Connection]]:
    # Unlike the standard library's executor, loky's does not run the user's script again in each process.
    from loky import ProcessPoolExecutor

    ours, theirs = Pipe()
    executor = ProcessPoolExecutor(1, initializer=_report_to, initargs=(theirs, log.getEffectiveLevel()))
    with ours, theirs:
        try:
            yield executor, ours
        finally:
            executor.shutdown(kill_workers=True)


def _report_to(parent: Connection, level: int) -> None:
    def exit_with_parent() -> None:
        with suppress(EOFError, OSError):
            parent.recv()  # nothing is ever sent, but the pipe closes however the parent ends
        os._exit(1)

    Thread(target=exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C also reaches the parent, which ends this process
    console.quiet = True  # only the parent draws bars
    log.setLevel(level)
    log.addHandler(QueueHandler(cast(Any, SimpleNamespace(put_nowait=parent.send))))
