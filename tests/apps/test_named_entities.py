"""`train-tagger` and `predict` on tags that mark entities, with a CRF and with a pretrained encoder."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from seqeval.metrics import classification_report
from seqeval.metrics.sequence_labeling import get_entities

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import tagger
from sparkdl_criteria.apps.tagger import Tagger, schemes, training
from sparkdl_criteria.apps.vocabulary import Vocabulary

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tagger-2"
PHRASES = {"Ann": "B-PER", "Bo Li": "B-PER I-PER", "New York": "B-LOC I-LOC", "saw": "O", "in": "O", "the": "O"}


def corpus(count, seed, longest=6):
    rng, phrases = np.random.default_rng(seed), list(PHRASES)
    chosen = [rng.choice(phrases, rng.integers(1, longest)) for _ in range(count)]
    return [(" ".join(row).split(), " ".join(map(PHRASES.get, row)).split()) for row in chosen]


def write(path, sentences):
    """As in WNUT 2017, a line with only a tab ends a sentence."""
    lines = ("".join(f"{word}\t{tag}\n" for word, tag in zip(*sentence, strict=True)) for sentence in sentences)
    path.write_text("\t\n".join(lines))
    return path


def train(command, folder, sentences, held_out, *flags):
    data = Path(tempfile.mkdtemp(dir=folder))  # The session's cache goes by the path.
    files = "--train", write(data / "train.conll", sentences), "--valid", write(data / "dev.conll", held_out)
    printed = command("train-tagger", *files, "--out", folder / "out", *flags)
    return printed, json.loads((folder / "out" / "metrics.json").read_text()), Tagger.load(folder / "out")


def assert_scored_as_seqeval(metrics, trained, held_out):
    gold, found = [tags for _, tags in held_out], [trained.tag(words) for words, _ in held_out]
    expected = classification_report(gold, found, output_dict=True, zero_division=0)
    overall = {name: metrics[f"entity_{name}"] for name in ("precision", "recall", "f1")}
    records = [*metrics["entities"], overall | {"type": "micro avg", "count": len(get_entities(gold))}]
    assert len(records) == len(expected) - 2
    for record in records:
        ours = [record[name] or 0 for name in ("precision", "recall", "f1", "count")]
        assert ours == pytest.approx(list(expected[record["type"]].values()))
    assert metrics["accuracy"] == pytest.approx(np.mean(np.concatenate(gold) == np.concatenate(found)))


def expected_spans(words, tags):
    return [(name, start, last + 1, " ".join(words[start : last + 1])) for name, start, last in get_entities(tags)]


@pytest.mark.parametrize("flags", [["--crf"], pytest.param([], marks=pytest.mark.slow)], ids=["crf", "softmax"])
def test_entities_are_scored_as_seqeval_does_and_unseen_ones_are_missed(command, tmp_path, flags):
    unseen = (["Bo", "Acme", "Li", "saw", "Ann"], ["B-PER", "B-ORG", "I-PER", "O", "B-ORG"])
    held_out, asked = [*corpus(12, 1), unseen], ["--metric", "entity-f1", "--metric", "r=Recall(None)"]
    printed, metrics, trained = train(command, tmp_path, corpus(80, 0), held_out, *flags, *asked)
    assert_scored_as_seqeval(metrics, trained, held_out)
    assert 0.7 < metrics["entity_f1"] == metrics["metrics"]["entity-f1"] < 1
    assert (metrics["metrics"]["r"]["B-ORG"], metrics["metrics"]["r"]["O"], metrics["unseen_tag_tokens"]) == (0, 1, 2)
    assert metrics["history"][-1]["validation_loss"] == pytest.approx(metrics["loss"], rel=1e-4)
    assert f"Entity F1 {metrics['entity_f1']:.2%}" in printed
    assert all(text in printed for text in ("  LOC", "  ORG", "entity-f1"))
    assert (trained.crf is not None and trained.crf.get_weights()[0].any()) == bool(flags)


def test_spans_follow_the_crf_and_survive_saving(tmp_path, rng):
    tags, words = ["O", "B-A", "I-A", "E-A", "S-A", "S-B"], list("abcdefgh")
    vocabulary = Vocabulary(words, [], tags)
    model, crf = tagger.new_model(vocabulary, 0), sdc.CRFCriterion(len(tags), tags=tags)
    for part in (model, crf):
        part.set_weights(rng.standard_normal(weight.shape, np.float32) / 3 for weight in part.get_weights())
    Tagger(model, vocabulary, crf=crf)._save(tmp_path)
    plain, stored, differs = Tagger(model, vocabulary), Tagger.load(tmp_path), False
    for sentence in (rng.choice(words, length).tolist() for length in range(12)):
        if sentence:
            path = crf.decode(model.forward(np.array([[words.index(word) + 1 for word in sentence]])))[0]
            assert stored.tag(sentence) == [tags[label - 1] for label in path]
        for one in (plain, stored):
            assert one.spans(iter(sentence)) == expected_spans(sentence, one.tag(sentence))
        differs |= plain.tag(sentence) != stored.tag(sentence)
    assert differs
    assert json.loads((tmp_path / "vocabulary.json").read_text())["format_version"] == 2
    plain._save(tmp_path)
    assert json.loads((tmp_path / "vocabulary.json").read_text())["format_version"] == 1
    assert Tagger.load(tmp_path).crf is None


def test_only_tags_of_a_scheme_have_spans():
    marking = [["O", "B-a", "I-a"], ["O", "I-a"], ["B", "I"], ["O", "U-a"]]
    assert all(map(schemes.marks_spans, marking))
    assert not any(map(schemes.marks_spans, [["NOUN", "O"], ["S", "E"], ["A", "B"], ["0", "1"]]))
    with pytest.warns(UserWarning, match=r"not \['o'\]"):
        schemes.warn_of_strays("job", ["o", "B-a", "I-a"])
    with pytest.raises(ValueError, match="mark no spans"):
        Tagger.load(FIXTURE.with_name("tagger-1")).spans(["we"])


def test_a_tagger_of_format_2_opens_and_shows_damage(tmp_path):
    assert Tagger.load(FIXTURE).spans(["Ann", "saw", "New", "York"]) == [
        ("PER", 0, 1, "Ann"),
        ("LOC", 2, 4, "New York"),
    ]
    for name in ("crf.safetensors", "encoder/model.safetensors"):
        file = shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True) / name
        file.write_bytes(file.read_bytes()[:-1] + b"\x01")
        with pytest.raises(ValueError, match=f"{name} is damaged"):
            Tagger.load(tmp_path)
        file.unlink()
        with pytest.raises(FileNotFoundError, match=f"{name} is missing"):
            Tagger.load(tmp_path)


@pytest.mark.parametrize(("sentences", "words"), [(1, 3), (100, 1500), (1000, 500_000), (10**6, 2 * 10**7)])
def test_fine_tuning_warms_up_and_ends_near_0_on_any_corpus(sentences, words):
    recipe = training.fine_tuning(training.Corpus(sentences, words, 0), 768, None, None, None)
    steps = recipe.epochs * -(-sentences // recipe.batch_size)
    rates = [recipe.optimizer.learning_rate_schedule.rate(1.0, step) for step in range(steps)]
    assert (rates[0] <= 0.5, max(rates), 0 < rates[-1] < 0.01) == (True, 1, True)
    assert recipe.batch_size * words / sentences <= 1024


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--encoder", "a", "--model", "lstm"], "leave one of them out"),
        (["--encoder", "roberta-base"], "not a folder; .* hf://OWNER/NAME"),
        (["--learning-rate", "0"], "expected a number above 0"),
    ],
    ids=["two networks", "no folder", "rate"],
)
def test_bad_flags_of_the_tagger(command, tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        command("train-tagger", "--out", tmp_path, *flags)


@pytest.mark.slow
def test_an_encoder_from_training_to_spans_in_files_and_then_replaced(command, tmp_path):
    import tiny_encoders

    encoder, held_out = tiny_encoders.save("roberta", tmp_path / "pretrained"), [*corpus(9, 1), *corpus(2, 2, 90)]
    flags = "--encoder", encoder, "--crf", "--workers", 2, "--learning-rate", 0.01, "--epochs", 4
    _, metrics, trained = train(command, tmp_path, corpus(80, 0), held_out, *flags, "--monitor", "entity-f1")
    shutil.rmtree(encoder)
    assert_scored_as_seqeval(metrics, trained, held_out)
    by_epoch = [record["validation_entity_f1"] for record in metrics["history"]]
    assert 0.9 < metrics["entity_f1"] == max(by_epoch) == by_epoch[metrics["best_epoch"] - 1]

    sentences = [words for words, _ in held_out] + [[], ["</s>", ""]]
    pd.DataFrame({"words": sentences}).to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    readers = {
        "parquet": pd.read_parquet,
        "jsonl": lambda path: pd.read_json(*path.glob("*.json"), lines=True),
        "csv": lambda path: pd.read_csv(*path.glob("*.csv")).map(json.loads),
    }
    for ending, read in readers.items():
        result = tmp_path / f"tagged.{ending}"
        command("predict", "--model", tmp_path / "out", "--input", tmp_path / "new.jsonl", "--out", result)
        rows = read(result)
        for words, tags, spans in zip(sentences, rows.predicted_tags, rows.predicted_spans, strict=True):
            assert list(tags) == trained.tag(words)
            assert [tagger.Span(**span) for span in spans] == expected_spans(words, list(tags))

    # IOB1, where B only separates two entities of one type.
    iob1 = [(["Ann", "Ann", "saw", "Rome"], ["I-PER", "B-PER", "O", "I-LOC"]), (["saw", "Ann"], ["O", "I-PER"])]
    (tmp_path / "out" / "encoder" / "notes.txt").write_text("mine")
    _, metrics, trained = train(command, tmp_path, iob1 * 40, iob1, "--crf", "--overwrite")
    assert (metrics["entity_f1"], trained.tag(iob1[0][0])) == (1, iob1[0][1])
    assert [path.name for path in (tmp_path / "out" / "encoder").iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_the_workers_of_a_large_model_share_the_cores_of_a_local_run():
    program = """
from sparkdl_criteria.apps import session
for master, pairs, tasks in ("local[5]", [], 2), ("local[5]", [], None), ("local[5]", ["spark.task.cpus=1"], 1):
    with session.started("job", session.default_conf(), master, pairs, 1, tasks) as spark:
        print(spark.conf.get("spark.task.cpus"))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.stdout.split() == ["2", "1", "1"], result.stderr
