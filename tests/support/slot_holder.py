"""Taking task slots away from a run, and giving them back."""

import contextlib
import threading

import tripwire


@contextlib.contextmanager
def holding(spark, gate, count=1, wait=True):
    """So many slots are busy until the file `gate` exists. With `wait`, the block starts once they are."""

    def hold(batches):
        for batch in batches:
            gate.with_suffix(f".{batch[0][0]}").touch()
            tripwire.eventually(gate.exists, 600)
            yield batch

    job = threading.Thread(target=spark.range(0, count, 1, count).mapInArrow(hold, "id long").collect)
    job.start()
    try:
        assert not wait or tripwire.eventually(lambda: len(list(gate.parent.glob(f"{gate.name}.[0-9]"))) == count, 180)
        yield
    finally:
        gate.touch()
        job.join()


def noting_spares(offer, mark):
    """`Rendezvous.offer` that creates a file once a spare slot is held, so that a step can wait for that."""

    def noting(rendezvous, task):
        offer(rendezvous, task)
        if rendezvous._spares:
            mark.touch()

    return noting
