"""Worker processes that are connected as in `fit`, without Spark."""

import contextlib
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import zmq

import sparkdl_criteria as sdc
from sparkdl_criteria.spark.transport.peers import Peers, Timeouts
from sparkdl_criteria.spark.transport.sockets import Keys


def run(
    work: Callable[[Peers], Any], hosts: list[str], unix: bool = False, prepare: Callable[[int], None] | None = None
) -> Any:
    """What `work` returns on the first worker. Each has one thread on one core, and calls `prepare(rank)` first."""
    keys, cores, context = Keys.new(), sorted(os.sched_getaffinity(0)), multiprocessing.get_context("fork")

    def main(rank: int, pipe: Connection) -> None:
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        sdc.set_num_threads(1)
        if prepare:
            prepare(rank)
        with contextlib.closing(Peers(zmq.Context(), keys, hosts, rank, Timeouts(600, 600))) as group:
            pipe.send(group.endpoints if unix else group.endpoints._replace(path=""))
            group.join(pipe.recv())
            result = work(group)
            group.leave()
        pipe.send(result)

    processes, pipes = [], []
    for rank in range(len(hosts)):
        our_end, their_end = context.Pipe()
        with their_end:
            (process := context.Process(target=main, args=(rank, their_end), daemon=True)).start()
        processes.append(process)
        pipes.append(our_end)
    endpoints = [pipe.recv() for pipe in pipes]
    for pipe in pipes:
        pipe.send(endpoints)
    results = [pipe.recv() for pipe in pipes]
    for process in processes:
        process.join()
    return results[0]
