"""`CTCCriterion` beside PyTorch, and `CRFCriterion` and its `decode` beside pytorch-crf, in float32.

Usage: python benchmarks/sequence_criteria.py

Lengths are ragged. Each side gets the batch in its own form: ours as `Sequences`, the peers padded and time first.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import race
import torch
import torchcrf
from torch.nn import functional

import sparkdl_criteria as sdc

#: Sequences, and the most frames, the classes and the most labels of one.
CTC_SHAPES = [
    (64, 26, 37, 8),
    (16, 50, 20, 10),
    (32, 200, 29, 40),
    (32, 800, 32, 200),
    (4, 4000, 32, 800),
    (32, 150, 500, 30),
    (16, 400, 5000, 60),
]
#: Sentences, the most words of one, and tags.
CRF_SHAPES = [(8, 40, 17), (32, 60, 17), (128, 60, 17), (1024, 60, 17), (16, 512, 17), (128, 60, 5), (64, 60, 73)]
Sides = dict[str, Callable[[], Any]]


def time_first(batch: sdc.Sequences) -> torch.Tensor:
    return torch.from_numpy(batch.to_padded()).transpose(0, 1).contiguous()


def assert_close(mine: Any, other: torch.Tensor, tolerance: float = 1e-4) -> None:
    expected = other.detach().numpy()
    np.testing.assert_allclose(mine, expected, tolerance, tolerance * np.abs(expected).max())


def ctc(rows: int, frames: int, classes: int, labels: int) -> Sides:
    random = np.random.default_rng(0)
    lengths = [random.integers(3 * most // 4, most + 1, rows) for most in (frames, labels)]
    x = sdc.Sequences(random.standard_normal((lengths[0].sum(), classes), np.float32), lengths[0])
    y = sdc.Sequences(random.integers(1, classes, lengths[1].sum()), lengths[1])
    criterion, logits = sdc.CTCCriterion(False, index_base=0), time_first(x).requires_grad_()
    given = [torch.from_numpy(array) for array in (y.values, *lengths)]

    def theirs(logits: torch.Tensor = logits) -> list[torch.Tensor]:
        loss = functional.ctc_loss(logits.log_softmax(2), *given, reduction="sum")
        return [loss, *torch.autograd.grad(loss, logits)]

    # In float32, PyTorch's gradient of a long sequence has only two or three correct digits.
    (loss, grad), expected = criterion.forward_backward(x, y), theirs(logits.double())
    assert_close(loss, expected[0])
    assert_close(grad.to_padded(), expected[1].transpose(0, 1))
    return {"ours": lambda: criterion.forward_backward(x, y), "theirs": theirs}


def crf(rows: int, words: int, tags: int) -> tuple[Sides, Sides]:
    """For the loss, and for decoding."""
    random = np.random.default_rng(0)
    lengths = np.ceil(random.gamma(3, words / 9, rows)).astype(int).clip(1, words)
    x = sdc.Sequences(random.standard_normal((lengths.sum(), tags), np.float32), lengths)
    y = sdc.Sequences(random.integers(tags, size=lengths.sum()), lengths)
    torch.manual_seed(0)
    criterion, peer = sdc.CRFCriterion(tags, False, index_base=0), torchcrf.CRF(tags)
    weights = [peer.transitions, peer.start_transitions, peer.end_transitions]
    criterion.set_weights([weight.detach().numpy() for weight in weights])
    scores, labels = time_first(x).requires_grad_(), time_first(y)
    mask = torch.arange(len(scores))[:, None] < torch.from_numpy(lengths)

    def ours() -> list[Any]:
        criterion.zero_grad_parameters()
        return [*criterion.forward_backward(x, y), *criterion.get_gradients()]

    def theirs() -> list[torch.Tensor]:
        loss = -peer(scores, labels, mask)
        return [loss, *torch.autograd.grad(loss, [scores, *weights])]

    def their_paths() -> list[list[int]]:
        with torch.no_grad():
            return peer.decode(scores, mask)

    loss, grad, *weight_grads = ours()
    for mine, other in zip([loss, time_first(grad), *weight_grads], theirs(), strict=True):
        assert_close(mine, other, 1e-3)
    # Where two paths score the same in float32, the sides may choose differently.
    assert np.mean(criterion.decode(x).values == np.concatenate(their_paths())) > 0.999
    return {"ours": ours, "theirs": theirs}, {"ours": lambda: criterion.decode(x), "theirs": their_paths}


def cases() -> Iterator[tuple[str, Sides]]:
    for shape in CTC_SHAPES:
        yield "CTC, {} × {:,} frames × {:,} classes, {} labels".format(*shape), ctc(*shape)
    for shape in CRF_SHAPES:
        for name, sides in zip(("CRF", "CRF decoding"), crf(*shape), strict=True):
            yield "{}, {:,} × {} words × {} tags".format(name, *shape), sides


def main() -> None:
    print(race.machine("pytorch-crf"), end="\n\n")
    print("| Case | Threads | Ours, ms | Over the peer |\n|---|---|---|---|")
    for name, sides in cases():
        for threads in (1, 2):
            sdc.set_num_threads(threads)
            torch.set_num_threads(threads)
            times = race.race(sides, rounds=5)
            speed = race.ratio(times["theirs"], times["ours"])
            print(f"| {name} | {threads} | {1000 * statistics.median(times['ours']):,.2f} | {speed} |", flush=True)


if __name__ == "__main__":
    race.restart_with_fair_allocator()
    main()
