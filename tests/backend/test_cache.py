"""The kernel cache, as seen from new processes."""

import os
import shutil
from pathlib import Path

import pytest
from processes import finish, run, start

import sparkdl_criteria as sdc

pytestmark = pytest.mark.slow

PACKAGE = Path(sdc.__file__).parent
#: Prints a loss of 2.5, then whether anything was compiled for it.
PROGRAM = """
from numba.core import event
import sparkdl_criteria as sdc
with event.install_recorder("numba:run_pass") as passes:
    print(sdc.MSECriterion().forward([1.0, 3.0], [0.0, 1.0]), "compiled" if passes.buffer else "loaded")
"""


def test_importing_loads_no_spark_and_compiles_nothing(tmp_path):
    assert run(tmp_path, "import sparkdl_criteria, sys; print('pyspark' in sys.modules)") == "False"
    assert not list(tmp_path.iterdir())


def test_cold_processes_fill_the_cache_together_and_damage_is_repaired(tmp_path):
    assert [finish(process)[:3] for process in [start(tmp_path, PROGRAM) for _ in range(4)]] == ["2.5"] * 4
    assert run(tmp_path, PROGRAM) == "2.5 loaded"
    (entry,) = (tmp_path / "cache" / "sparkdl_criteria").iterdir()
    data = entry.read_bytes()
    for damaged in (data[: len(data) // 2], data[:-50] + bytes(50)):
        entry.write_bytes(damaged)
        assert run(tmp_path, PROGRAM) == "2.5 compiled"
    assert run(tmp_path, PROGRAM) == "2.5 loaded"


def test_an_edit_to_a_helper_in_a_nested_folder_expires_the_cache(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    assert run(tmp_path, PROGRAM) == "2.5 compiled"
    source = copy / "backend" / "simd" / "intrinsics.py"
    source.write_text(source.read_text().replace("builder.fadd(", "builder.fsub("))
    assert run(tmp_path, PROGRAM) == "-2.5 compiled"


def test_from_a_zip_with_no_home_to_write_in(tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", PACKAGE.parent, PACKAGE.name)
    program = PROGRAM + "assert '.zip' in sdc.__file__"
    variables = {
        "PYTHONPATH": archive,
        "NUMBA_CACHE_DIR": "",
        "XDG_CACHE_HOME": "",
        "HOME": os.devnull,
        "TMPDIR": tmp_path,
    }
    assert [run(tmp_path, program, **variables) for _ in range(2)] == ["2.5 compiled", "2.5 loaded"]


def test_without_a_temporary_folder(tmp_path):
    program = "import tempfile; tempfile._candidate_tempdir_list = list" + PROGRAM
    for home in (os.devnull, tmp_path):
        assert run(tmp_path, program, NUMBA_CACHE_DIR="", XDG_CACHE_HOME=home) == "2.5 compiled"
    assert list(tmp_path.glob("sparkdl_criteria/*.kernel"))


def test_a_folder_that_others_can_write_to_is_not_trusted(tmp_path):
    (shared := tmp_path / "sparkdl_criteria_home" / "sparkdl_criteria").mkdir(parents=True)
    shared.chmod(0o777)
    assert run(tmp_path, PROGRAM, NUMBA_CACHE_DIR="", XDG_CACHE_HOME=shared.parent, TMPDIR=tmp_path) == "2.5 compiled"
    assert not list(shared.iterdir())


def test_named_tuples_of_one_name_have_entries_of_their_own(tmp_path):
    """Each class is first compiled in a process of its own, where numba would give both the same symbol."""
    program = """
import collections, os
from numba.core import event
from sparkdl_criteria.backend.parallel import parallel_for
from sparkdl_criteria.backend.thread_pool import parallel_kernel

def size_of(chunk, start, stop, windows):
    return windows[0].size

size_of.__module__ = "sparkdl_criteria.test"  # Only the package's kernels are cached.
size_of = parallel_kernel(size_of)
with event.install_recorder("numba:run_pass") as passes:
    for fields in os.environ["FIELDS"].split(";"):
        print(parallel_for(size_of, 1, 1, (collections.namedtuple("Window", fields)(3, 2), 0.5)), end=" ")
print("compiled" if passes.buffer else "loaded")
"""
    assert run(tmp_path, program, FIELDS="size stride") == "3 compiled"
    assert run(tmp_path, program, FIELDS="stride size") == "2 compiled"
    assert run(tmp_path, program, FIELDS="size stride;stride size") == "3 2 loaded"
