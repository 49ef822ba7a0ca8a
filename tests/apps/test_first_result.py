"""What keeps a job short: counting in one query, few Spark jobs, and compiling ahead."""

import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from spark_jobs import counting_jobs

from sparkdl_criteria.apps import example_text, tagger, word_counts
from sparkdl_criteria.apps.language_model.words import Lexicon, Tokenizer
from sparkdl_criteria.apps.results import ResultFolder
from sparkdl_criteria.apps.tag_counts import NO_TAG, TagCounts
from sparkdl_criteria.apps.vocabulary import Vocabulary
from sparkdl_criteria.spark import sharding

# U+FF5E comes before U+1F600 in UTF-8 and in Python, and after it in UTF-16.
WORDS = ["", "a", "Ab", "é", "\uff5e", "\U0001f600", *(f"{'wW'[k % 2]}{k}" for k in range(60))]


def by_count(counts):
    return [key for key, _ in sorted(sorted(counts.items()), key=lambda item: -item[1])]


@pytest.fixture
def rows(rng):
    def draw(values, size):
        return [values[k] for k in rng.integers(len(values), size=size)]

    return [
        (draw(WORDS, n), draw(["X", "Y", "Z", NO_TAG], n), k % 3 == 0) for k, n in enumerate(rng.integers(8, size=60))
    ]


def test_the_counts_of_a_tagged_corpus_are_those_of_plain_python(spark, rows):
    training, held_out = (
        Counter(pair for words, tags, side in rows if side == wanted for pair in zip(words, tags, strict=True))
        for wanted in (False, True)
    )
    words, tags = (Counter(pair[k] for pair in training.elements()) for k in (0, 1))
    del tags[NO_TAG]
    shapes = Counter("aA"[word[:1].isupper()] + word[-2:].lower() for word in words if words[word] == 1)

    def guess(word):
        return max(((training[word, tag], tag) for tag in tags if training[word, tag]), default=(0, by_count(tags)[0]))

    expected = TagCounts(
        [word for word in by_count(words) if words[word] > 1],
        by_count(shapes),
        by_count(tags),
        Counter(len(words) for words, _, side in rows if not side),
        Counter(tag for _, tag in held_out.elements()),
        sum(guess(word)[1] == tag for word, tag in held_out.elements()),
    )
    df = spark.createDataFrame(rows, "words array<string>, tags array<string>, held_out boolean")
    assert TagCounts.of_sentences("job", df) == expected
    assert Vocabulary.build("job", tagger.count_pairs(df.where("not held_out"))) == Vocabulary(*expected[:3])


def test_the_counts_of_a_text_are_those_of_plain_python_from_two_jobs(spark, rows):
    lines, tokenizer = [(" ".join(words).replace("é", "e"), side) for words, _, side in rows], Tokenizer(False, True)
    sides = [[text.split() for text, side in lines if side == wanted and text.split()] for wanted in (False, True)]
    counts = [Counter(word for line in side for word in line) for side in sides]
    known = by_count(counts[0])[:9]
    with counting_jobs(spark) as jobs:
        lexicon, *found = Lexicon.with_counts(spark.createDataFrame(lines, ["text", "held_out"]), tokenizer, 9, 2)
    assert (lexicon, len(jobs)) == (Lexicon(known, len(counts[0]) - 9, tokenizer), 2)
    for side, words, targets in zip(sides, counts, found, strict=True):
        of_known = [words[word] for word in known]
        assert targets.tolist() == [len(side), words.total() - sum(of_known), *of_known]


@given(st.lists(st.sampled_from([None, *"abcdef"])), st.integers(1, 4))
def test_a_task_never_parts_the_rows_of_a_word(words, size):
    table = pa.table({"word": pa.array(sorted(words, key=lambda word: word or ""), pa.string())})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_counts, "_PIECE_ROWS", 2)
        pieces = [piece["word"].to_pylist() for piece in word_counts._whole_words(table.to_batches(size))]
    assert [word for piece in pieces for word in piece] == table["word"].to_pylist()
    assert sum(len(set(piece)) for piece in pieces) == len(set(words))
    assert all(len(set(piece)) <= 1 + size for piece in pieces)


def test_the_workers_keys_come_from_sparks_hash(spark):
    hashes = spark.range(5000).selectExpr("hash(int(id))").collect()
    np.testing.assert_array_equal(sharding.int_hashes(5000), np.ravel(hashes))


def test_the_demo_runs_five_spark_jobs(spark, tmp_path):
    session = spark.newSession()
    session.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "10000")
    folder = ResultFolder("job", str(tmp_path), tagger.FILES, False)
    with counting_jobs(session) as jobs:
        tagger.run(session, None, None, folder, tagger.Settings(1, 2, 128, 0))
    # Before Spark 4.1, more jobs measure the rows, to limit the bytes of a batch.
    assert len(jobs) == 5 if spark.version >= "4.1" else len(jobs) <= 12


def test_the_example_reaches_spark_unchanged(spark):
    assert list(map(tuple, example_text.sentences(spark).collect())) == list(example_text.paragraphs())
    assert [row.text for row in example_text.lines(spark).collect()] == example_text.prose()


def test_a_warm_up_is_silent_and_ends_with_its_block():
    script = """if True:
        import multiprocessing, os, time
        from sparkdl_criteria.apps import warming

        def failing():
            print("noise", flush=True)
            raise ValueError

        with warming.in_background(failing):
            multiprocessing.active_children()[0].join()
        with warming.in_background(lambda: time.sleep(600)):
            (child,) = multiprocessing.active_children()
        print(child.is_alive())
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300, check=True)
    assert (result.stdout, result.stderr) == ("False\n", "")


@pytest.mark.slow
def test_the_demo_compiles_nothing_after_its_warm_up(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache := tmp_path / "cache"))
    script = "from sparkdl_criteria.apps.tagger.warm_up import warm_up; warm_up()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
    assert (kernels := set(cache.rglob("*.kernel")))
    result = submit("train_tagger", "--workers", "2", "--epochs", "1", "--out", tmp_path / "out")
    assert result.returncode == 0, result.stdout
    assert set(cache.rglob("*.kernel")) == kernels
