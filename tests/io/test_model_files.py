import itertools
import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.language_model import LanguageModel
from sparkdl_criteria.apps.segmenter import Segmenter
from sparkdl_criteria.apps.tagger import Tagger
from sparkdl_criteria.io import config

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_format_1_opens_whole():
    expected = json.loads((FIXTURES / "model-1.json").read_text())
    model = sdc.load(FIXTURES / "model-1.safetensors")
    np.testing.assert_allclose(model.forward(expected["input"]), expected["output"], atol=1e-6)
    table, window, _, dropout, shared, _, again, *_ = model.layers
    assert (table.max_norm, table.should_scale_grad_by_freq, window.same_length, dropout.init_p) == (
        1.5,
        True,
        True,
        0.25,
    )
    assert shared is again
    assert not model.is_training()


def test_files_of_format_1_with_checksums_open():
    folder = FIXTURES / "checksums-1"
    assert all(b'"checksum"' in file.read_bytes() for file in folder.iterdir())
    assert Tagger.load(folder).tag(["été", "a"]) == ["X", "Y"]


@pytest.fixture
def saved(tmp_path):
    sdc.Sequential().add(sdc.Linear(3, 2)).save(tmp_path / "new folder" / "model")
    return tmp_path / "new folder" / "model"


def test_every_truncation_is_refused(saved):
    data = saved.read_bytes()
    for size in range(0, len(data), 7):
        saved.write_bytes(data[:size])
        with pytest.raises(ValueError, match="is damaged"):
            sdc.load(saved)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format version 2.*upgrade"),
        ('"Linear"', '"os.system"', "class 'os.system'"),
        ('"input_size": 3', '"input_size": 3000000000000', r"weight has shape \(2, 3\)"),
        ('"with_bias": true', '"with_bias": false', "no layer owns '0.bias'"),
        ('"members": [0]', '"members": [1]', "damaged"),
        ('"layers"', '"other"', "lacks 'layers'"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(saved, old, new, message):
    with safetensors.safe_open(saved, "np") as file:
        header = file.metadata()["sparkdl_criteria"]
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(saved), saved, {"sparkdl_criteria": header.replace(old, new)}
    )
    with pytest.raises(ValueError, match=message):
        sdc.load(saved)


def test_no_overwritten_byte_changes_a_model_unnoticed(saved):
    data, expected, refused = saved.read_bytes(), sdc.load(saved), set()
    for place, bit in itertools.product(range(len(data)), (1, 4, 64)):
        saved.write_bytes(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
        try:
            model = sdc.load(saved)
        except ValueError as error:
            refused.add(str(error).startswith(f"load: {saved} ") and "damaged" in str(error))
        else:
            np.testing.assert_equal((repr(model), model.get_weights()), (repr(expected), expected.get_weights()))
    assert refused == {True}


def test_a_checkpoint_that_is_opened_as_a_model_is_checked_too(tmp_path):
    data = next((FIXTURES / "checkpoint-1").iterdir()).read_bytes()
    (tmp_path / "a").write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with pytest.raises(ValueError, match="a is damaged .*checksum of its weights"):
        sdc.load(tmp_path / "a")


@pytest.mark.parametrize(
    ("kind", "fixture", "file", "key"),
    [
        (Tagger, "tagger-1", "vocabulary.json", "words"),
        (LanguageModel, "language-model-1", "vocabulary.json", "words"),
        (Segmenter, "segmenter-1", "segmenter.json", "labels"),
    ],
)
def test_a_changed_vocabulary_or_description_is_refused_until_its_checksum_goes(tmp_path, kind, fixture, file, key):
    kind.load(FIXTURES / fixture)._save(tmp_path)
    stored = json.loads((tmp_path / file).read_text("utf-8"))
    (tmp_path / file).write_text(json.dumps(stored, indent=2, sort_keys=True))
    kind.load(tmp_path)
    stored[key].reverse()
    (tmp_path / file).write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=f'{file} is damaged, .* remove its entry "checksum"'):
        kind.load(tmp_path)
    del stored["checksum"]
    (tmp_path / file).write_text(json.dumps(stored))
    assert isinstance(kind.load(tmp_path), kind)


def test_a_file_that_claims_more_than_the_memory_gets_an_error(tmp_path):
    """Its weights are a hole, and take no room on the disk. The smaller one can be mapped, but not copied."""
    program = """
import resource, sys, psutil, sparkdl_criteria as sdc
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (3 << 29), -1))
for path in sys.argv[1:]:
    try:
        sdc.load(path)
    except ValueError as error:
        print(error)
"""
    for rows in (2**28, 2**34):
        layers = [{"class": "LookupTable", "settings": {"n_index": rows, "n_output": 1}}]
        metadata = {"sparkdl_criteria": json.dumps({"format_version": 1, "kind": "model", "layers": layers})}
        weight = {"dtype": "F32", "shape": [rows, 1], "data_offsets": [0, 4 * rows]}
        header = json.dumps({"__metadata__": metadata, "0.weight": weight}).encode()
        (tmp_path / str(rows)).write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(tmp_path / str(rows), 8 + len(header) + 4 * rows)
    run = subprocess.run([sys.executable, "-c", program, *tmp_path.iterdir()], capture_output=True, text=True)
    assert (run.stdout.count("more memory than this process can get"), run.stderr) == (2, "")


def test_a_recipe_makes_no_weights_of_its_own():
    recipe, arrays = config.to_config(sdc.LinearCrossEntropyCriterion(2, 3))
    recipe["settings"] |= {"n_classes": 2**31 - 1, "input_size": 2**20, "init_weight": None}
    with pytest.raises(ValueError, match="weights of its LinearCrossEntropyCriterion are missing"):
        config.from_config(recipe, arrays)


def test_a_failed_save_leaves_the_earlier_file(saved):
    before, limits = saved.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="model"):
            sdc.Linear(1000, 1000).save(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(FileExistsError, match="over_write"):
        sdc.ReLU().save(saved, over_write=False)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


def test_paths_that_cannot_work(tmp_path):
    with pytest.raises(FileNotFoundError, match="a folder"):
        sdc.load(tmp_path)
    with pytest.raises(ValueError, match="is a URI"):
        sdc.ReLU().save("s3://bucket/model")


def test_a_small_file_cannot_stand_for_an_endless_model(tmp_path):
    records = [{"class": "ReLU", "settings": {}}]
    records += [{"class": "Sequential", "settings": {}, "members": [k, k]} for k in range(60)]
    header = json.dumps({"format_version": 1, "kind": "model", "layers": records})
    safetensors.numpy.save_file({}, tmp_path / "a", {"sparkdl_criteria": header})
    with pytest.raises(ValueError, match="more than 10,000 layers"):
        sdc.load(tmp_path / "a")
