"""What keeps the copies of a module equal across the workers of `fit`, and a continued run equal to an unbroken one."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.modules.batchnorm import _BatchNorm

from sparkdl_criteria.core.collective import Collective
from sparkdl_criteria.core.warn import warn
from sparkdl_criteria.interop.module.state import EMBEDDINGS, OWNER, stored_buffers


def warn_of_batch_dependence(module: torch.nn.Module) -> None:
    """Name the settings under which PyTorch's result for a row depends on the other rows of a call."""
    for path, part in module.named_modules():
        name = f"{OWNER}: {path or 'the module'}"
        if isinstance(part, _BatchNorm) and not part.track_running_stats:
            warn(f"{name} has track_running_stats=False, so predictions depend on the partitions; make it True")
        if isinstance(part, EMBEDDINGS) and (part.max_norm or part.scale_grad_by_freq):
            warn(
                f"{name} has max_norm or scale_grad_by_freq, which see only one worker's rows; use a LookupTable "
                "before the module, whose options see the whole batch"
            )


@contextlib.contextmanager
def seeded(keys: np.ndarray | None) -> Iterator[None]:
    """In the block, PyTorch's random numbers follow from the keys of the rows. They differ from epoch to epoch."""
    if keys is None:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(np.bitwise_xor.reduce(keys)))
        yield


@contextlib.contextmanager
def sparse_embeddings(module: torch.nn.Module) -> Iterator[None]:
    """In the block, embeddings give sparse gradients, so that workers send only the rows that they looked up.

    The update stays dense. Half of the weights of a small pretrained encoder are its embedding.
    """
    changed = [
        part
        for part in module.modules()
        if type(part) is torch.nn.Embedding
        and "weight" in part._parameters
        and not (part.sparse or part.scale_grad_by_freq)
    ]
    try:
        for part in changed:
            part.sparse = True
        yield
    finally:
        for part in changed:
            part.sparse = False


@contextlib.contextmanager
def equal_buffers(module: torch.nn.Module, collective: Collective) -> Iterator[None]:
    """After the block, all workers have the buffers of the first one that changed them. DDP does much the same."""

    def buffers() -> dict[str, torch.Tensor]:
        return {
            f"{path}.{name}".lstrip("."): tensor
            for path, part in module.named_modules()
            for name, tensor in stored_buffers(part).items()
            if not isinstance(part, _BatchNorm)
        }

    # Comparing is the only way to see a change through `.data`, which is how moving averages are often written.
    before = {name: tensor.clone() for name, tensor in buffers().items()}
    yield
    if not before:
        return
    after = buffers()
    changed = {
        name: tensor.numpy(force=True).copy()
        for name, tensor in after.items()
        if name in before and not tensor.equal(before[name])
    }
    messages = collective.all_gather(changed)
    for name in sorted({name for message in messages for name in message}):
        first, *others = (message[name] for message in messages if name in message)
        after[name].data = torch.tensor(first)
        if not all(np.array_equal(first, other, equal_nan=True) for other in others):
            warn(
                f"{OWNER}: the buffer {name} changes with each worker's own rows, and all get that of the first, so it "
                "depends on num_workers; use one worker, or compute it in a Layer with context.collective"
            )
