"""Spark's daemon, made quicker for many small tasks. The tests of jobs and clusters use Spark's own."""

import importlib
import sys

if __name__ == "__main__":
    # Each task would read the directories of Spark's archives again. pip has installed the same code.
    sys.path[:] = [path for path in sys.path if not path.endswith((".zip", ".jar"))]
    sys.path_importer_cache.clear()
    # Each refused input ends a worker, and its successor would import these.
    for name in ("numba", "pandas", "pyarrow.compute", "pyspark.ml", "pyspark.worker", "transformers.modeling_utils"):
        importlib.import_module(name)
    importlib.import_module("pyspark.daemon").manager()
