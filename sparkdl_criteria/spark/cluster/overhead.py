"""Shortening what Spark's Python worker does between two tasks, which can take longer than the tasks."""

import gc
import os
import sys
import zipimport

_SPARKS_ARCHIVES = "pyspark.zip", "py4j-", "spark-core_"
_frozen_modules = 0


def freeze_new_modules() -> None:
    """Spark collects garbage after every task, and would go through the objects of all modules each time.

    Other objects that exist now are spared too. They are still freed when nothing refers to them, but not in a cycle.
    """
    global _frozen_modules
    if len(sys.modules) > _frozen_modules:
        _frozen_modules = len(sys.modules)
        gc.freeze()


def unfreeze() -> None:
    """Let the collection after this task find all garbage."""
    global _frozen_modules
    _frozen_modules = 0
    gc.unfreeze()


def forget_zip_importers() -> None:
    """Drop the cached importers of Spark's own archives. Python makes one again when it needs it.

    Spark 3.5 calls `importlib.invalidate_caches` before every task, and with Python 3.11 each importer then reads the
    directory of its archive anew.
    """
    for path, importer in list(sys.path_importer_cache.items()):
        archive = os.path.basename(importer.archive) if isinstance(importer, zipimport.zipimporter) else ""
        if archive.startswith(_SPARKS_ARCHIVES):
            sys.path_importer_cache.pop(path, None)
