"""What a worker is spared between tasks, and that it still frees models and imports modules."""

import gc
import importlib
import sys
import types
import weakref
import zipfile

import numpy as np
import pytest

from sparkdl_criteria.spark.cluster import overhead, tasks
from sparkdl_criteria.spark.cluster.shipping import FILE_THRESHOLD, ship


def test_modules_of_earlier_tasks_are_not_collected_again(spark):
    def task(batches):
        list(batches)  # Spark ends a worker that leaves rows unread.
        if module := sys.modules.get("imported_late"):
            yield b"seen" if any(found is module for found in gc.get_objects()) else b"spared"
        sys.modules.setdefault("imported_late", types.ModuleType("imported_late"))

    assert set(tasks.collect("job", spark.range(0, 12, 1, 12), task)) == {b"spared"}


def test_a_large_model_with_a_cycle_is_freed_although_it_was_frozen(spark):
    df, model = spark.range(0, 1, 1, 1), types.SimpleNamespace(weights=np.zeros(FILE_THRESHOLD, np.uint8))
    model.itself = model
    large, *others = (ship(df, value) for value in (model, "second", "third"))

    def task(_):
        weights = weakref.ref(large.value.weights)
        gc.freeze()
        yield from (other.value.encode() for other in others)
        gc.collect()
        yield b"freed" if weights() is None else b"kept"

    assert tasks.collect("job", df, task) == [b"second", b"third", b"freed"]


@pytest.mark.parametrize(("archive", "is_kept"), [("pyspark.zip", False), ("mine.zip", True)])
def test_only_the_importers_of_sparks_archives_are_dropped(tmp_path, monkeypatch, archive, is_kept):
    first, second = (f"{name}_of_{archive[:-4]}" for name in ("first", "second"))
    with zipfile.ZipFile(path := str(tmp_path / archive), "w") as file:
        file.writestr(f"{first}.py", "")
        file.writestr(f"{second}.py", "answer = 2")
    monkeypatch.syspath_prepend(path)
    importlib.import_module(first)
    overhead.forget_zip_importers()
    assert (path in sys.path_importer_cache) == is_kept
    assert importlib.import_module(second).answer == 2
