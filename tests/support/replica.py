"""The step loop on made-up sentences, without Spark."""

import contextlib
import math
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import safetensors.numpy
from models import chain

import sparkdl_criteria as sdc
from sparkdl_criteria.io import fingerprint
from sparkdl_criteria.training.checkpoints import Checkpointing
from sparkdl_criteria.training.group import ProcessGroup
from sparkdl_criteria.training.loop import Replica
from sparkdl_criteria.training.plan import Plan
from sparkdl_criteria.training.samples import Roles, Samples
from sparkdl_criteria.training.store import SHARD_BITS, Store

ROLES, ROWS, STEPS_PER_EPOCH = Roles("features", "label"), 23, 5


class Halt(Exception):
    pass


class Listener:
    def __init__(self, halt_at=None):
        self.halt_at, self.steps = halt_at, []

    def stepped(self, state):
        self.steps.append(state.step)
        if state.step == self.halt_at:
            raise Halt

    def resumed(self, step):
        pass

    def saved(self, file):
        pass


class Queued(ProcessGroup):
    """Threads that talk through queues, and count what they send."""

    def __init__(self, rank, size, queues):
        super().__init__(rank, size)
        self.queues, self.sent = queues, 0

    def stop(self):
        """Make the others fail at once, rather than wait for this worker."""
        for link in self.queues.values():
            link.put(b"")

    def _send(self, distance, message):
        self.sent += len(data := safetensors.numpy.save(message))
        self.queues[self.rank, distance].put(data)

    def _receive(self, distance):
        return safetensors.numpy.load(self.queues[(self.rank - distance) % self.size, distance].get(timeout=240))


def in_threads(groups, work):
    with ThreadPoolExecutor(len(groups)) as pool:
        return list(pool.map(work, groups))


def queued(size):
    queues = {(rank, distance): queue.SimpleQueue() for rank in range(size) for distance in range(size)}
    return [Queued(rank, size, queues) for rank in range(size)]


def new_plan(folder=None, seconds=0, epochs=2, optimizer=None, rows=30):
    embedding = sdc.LookupTable(rows, 4, max_norm=1.5, should_scale_grad_by_freq=True)
    model = chain(embedding, sdc.Dropout(0.2), sdc.Tanh(), sdc.Linear(4, 3)).reset(seed=0)
    model.set_weights([weight.astype(np.float64) for weight in model.get_weights()])
    criterion = sdc.TimeDistributedMaskCriterion(sdc.CrossEntropyCriterion([1, 2, 0.5]))
    optimizer = sdc.Adam(0.05, 0.1) if optimizer is None else optimizer._fresh()
    described = fingerprint.describe(model=model, criterion=criterion, optimizer=optimizer)
    saving = folder and Checkpointing(str(folder), seconds, described)
    return Plan(model, criterion, optimizer, math.ceil(ROWS / STEPS_PER_EPOCH), epochs, 0, 0.5, saving)


def train(plan, group=None, listener=None):
    """Each sentence is a shard of its own, and serves for validation too."""
    group, rng = group or ProcessGroup(), np.random.default_rng(0)
    words = [rng.integers(1, 31, length) for length in rng.integers(0, 9, ROWS)]
    rows = np.arange(group.rank, ROWS, group.size)
    ids = sdc.Sequences.from_list([words[k] for k in rows])
    with contextlib.closing(Store("fit", ROLES)) as store:
        store.append(
            Samples(ROLES, [ids, sdc.Sequences(ids.values % 3 + 1, ids.lengths)], rows), rows << (64 - SHARD_BITS)
        )
        store.number()
        return Replica(plan, group, store, store).train(listener or Listener())


def bits(model):
    return [weight.tobytes() for weight in model.get_weights()]


def untimed(history):
    return [
        {key: value for key, value in record.items() if "second" not in key and key != "workers"} for record in history
    ]
