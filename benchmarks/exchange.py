"""What one step's exchange of a dense gradient costs a worker, and a projection to more workers than fit here.

Usage: python benchmarks/exchange.py     on Linux, with nothing else using loopback

The processes share this machine's cores, so the measure is each one's processor time, ZeroMQ's thread included.
Bytes are those that crossed the loopback interface, with encryption and TCP's headers.
"""

import math
import multiprocessing
import statistics
import time
from typing import Any

import numpy as np
import psutil
import race
import zmq

import sparkdl_criteria as sdc
from sparkdl_criteria.spark.transport.peers import Peers, Timeouts
from sparkdl_criteria.spark.transport.sockets import Keys
from sparkdl_criteria.training.replicas import all_reduce_gradients, all_reduce_totals

WORKERS, SMALL, LARGE, ROUNDS = (2, 3, 4, 8, 16), 100, 1_000_000, 5
STEPS = {SMALL: 100, 100_000: 20, LARGE: 4}
# Assumed, not measured: a network of 10 Gbit/s that takes 0.1 ms one way.
NETWORK_SECONDS_PER_BYTE, NETWORK_SECONDS = 8 / 10e9, 1e-4


def worker(rank: int, size: int, keys: Keys, ports: Any, barrier: Any, results: Any) -> None:
    group = Peers(zmq.Context(), keys, ["127.0.0.1"] * size, rank, Timeouts(600, 600))
    ports[rank] = group.ports
    barrier.wait()
    group.join(list(ports))
    totals = sdc.TimeDistributedMaskCriterion(sdc.MSECriterion()).totals(np.zeros((1, 64)), np.ones((1, 64)))
    for weights in [*STEPS] * ROUNDS:
        parameters = sdc.Linear(weights, 1, False)._parameters()
        barrier.wait()
        sent, started = psutil.net_io_counters(pernic=True)["lo"].bytes_sent, time.process_time()
        barrier.wait()
        for _ in range(STEPS[weights]):
            all_reduce_totals(group, totals)
            all_reduce_gradients(group, parameters, totals)
        barrier.wait()
        seconds, sent = time.process_time() - started, psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent
        results.append((weights, seconds / STEPS[weights], sent / STEPS[weights] / size))
    group.leave()


def measure(size: int) -> dict[int, tuple[float, float]]:
    """For each number of weights, the medians of a worker's seconds and bytes."""
    with multiprocessing.Manager() as manager:
        shared = Keys.new(), manager.list([None] * size), multiprocessing.Barrier(size), manager.list()
        processes = [multiprocessing.Process(target=worker, args=(rank, size, *shared)) for rank in range(size)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        results = list(shared[-1])
    return {
        weights: (statistics.median(run[1] for run in runs), statistics.median(run[2] for run in runs))
        for weights in STEPS
        if (runs := [run for run in results if run[0] == weights])
    }


def volume(size: int, weights: int) -> float:
    return 2 * (size - 1) / size * 4 * weights


def main() -> None:
    print(race.machine(), end="\n\n")
    sdc.TimeDistributedMaskCriterion(sdc.MSECriterion()).totals(np.zeros((1, 64)), np.ones((1, 64)))
    found = {size: measure(size) for size in WORKERS}
    print(f"| Workers | {' | '.join(f'{weights:,} weights' for weights in STEPS)} |\n{'|---' * (len(STEPS) + 1)}|")
    for size, row in found.items():
        cells = (f"{seconds * 1e3:.2f} ms, {sent / 1e3:,.0f} kB" for seconds, sent in row.values())
        print(f"| {size} | {' | '.join(cells)} |")

    # Two workers swap one message for the divisors and one for the rest.
    per_round, most = found[2][SMALL][0] / 2, max(WORKERS)
    per_byte = (found[most][LARGE][0] - found[most][SMALL][0]) / volume(most, LARGE)
    print(f"\n{per_round * 1e3:.2f} ms a round, {per_byte * 1e9:.1f} ms a megabyte\n")
    sizes = (100_000, 1_000_000, 10_000_000)
    print(f"| Workers | Rounds | {' | '.join(f'{weights:,} weights' for weights in sizes)} |\n{'|---' * 5}|")
    for size in (8, 16, 32, 64, 128, 256):
        rounds = 6 * math.ceil(math.log2(size))
        waiting = rounds * (per_round + NETWORK_SECONDS)
        times = (waiting + volume(size, weights) * (per_byte + NETWORK_SECONDS_PER_BYTE) for weights in sizes)
        print(f"| {size} | {rounds} | {' | '.join(f'{seconds * 1e3:.0f} ms' for seconds in times)} |")


if __name__ == "__main__":
    main()
