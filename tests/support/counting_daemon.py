"""Spark's daemon with an empty kernel cache for each executor, which notes in a file each kernel that it compiles.

Executor 2 has another kind of processor than the others.
"""

import importlib
import json
import os
from pathlib import Path

import psutil

if __name__ == "__main__":
    # The folder of an executor's JVM has its number for a name.
    site, executor = Path(os.environ["SITE_FOLDER"]), Path(psutil.Process().parent().cwd()).name
    os.environ["EXECUTOR"] = executor
    os.environ["NUMBA_CACHE_DIR"] = str(site / "caches" / executor)
    if executor == "2":
        os.environ["NUMBA_CPU_NAME"] = "generic"
    cache = importlib.import_module("sparkdl_criteria.backend.cache")
    write = cache.write

    def noting(key, code):
        with open(site / "compiled.jsonl", "a") as file:
            print(json.dumps([executor, cache._file_name(key)]), file=file)
        write(key, code)

    cache.write = noting
    importlib.import_module("pyspark.daemon").manager()
