"""`evaluate --metric`, and the newer criteria on the command line."""

import json

import numpy as np
import pytest
from sklearn import metrics as sk

import sparkdl_criteria as sdc
from sparkdl_criteria.apps import metric_text

pytestmark = pytest.mark.slow


def write(path, **columns):
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    path.write_text("\n".join(json.dumps(row, default=lambda value: value.tolist()) for row in rows))
    return path


def scored(command, tmp_path, path, *flags):
    printed = command("evaluate", "--input", path, "--out", tmp_path / "out", "--overwrite", *flags)
    return json.loads((tmp_path / "out" / "metrics.json").read_text()), printed


def test_metrics_reach_the_summary_the_file_and_the_report(command, tmp_path, rng):
    x, y, weights = rng.standard_normal((40, 2)), rng.integers(0, 2, 40), rng.integers(1, 4, 40)
    path = write(
        tmp_path / "a.jsonl", prediction=x, label=np.take(["<no>", "yes"], y), w=weights, shop=np.arange(40) % 2
    )
    flags = [f"--metric={text}" for text in ("AUC", "accuracy", "each=F1(none)", "confusion-matrix")]
    flags += ["--classes=<no>,yes", "--by=shop", "--weight-col=w", "--criterion=cross-entropy"]
    metrics, printed = scored(command, tmp_path, path, *flags)
    best, found = x.argmax(axis=1), metrics["metrics"]
    assert found["AUC"] == pytest.approx(sk.roc_auc_score(y, np.diff(x), sample_weight=weights))
    assert found["accuracy"] == pytest.approx(sk.accuracy_score(y, best, sample_weight=weights))
    assert found["each"]["yes"] == pytest.approx(sk.f1_score(y, best, sample_weight=weights))
    assert found["confusion-matrix"] == sk.confusion_matrix(y, best, sample_weight=weights).tolist()
    by_shop = {group["group"]: group["metrics"]["accuracy"] for group in metrics["groups"]}
    assert by_shop[1] == pytest.approx(sk.accuracy_score(y[1::2], best[1::2], sample_weight=weights[1::2]))
    page = (tmp_path / "out" / "report.html").read_text()
    assert f"AUC       {found['AUC']:.6g}" in printed
    assert all(text in page for text in (f"{found['AUC']:.4f}", "predicted yes", "&lt;no&gt;", f"{by_shop[1]:.4f}"))


def test_the_confusion_matrix_of_a_binary_criterion_starts_at_0(command, tmp_path):
    path = write(tmp_path / "a.jsonl", prediction=[0.2, 0.9, 0.7], label=[0, 1, 0])
    metrics, _ = scored(command, tmp_path, path, "--criterion=bce", "--metric=m=confusion-matrix")
    assert (metrics["metrics"], metrics["matrix_classes"]) == ({"m": [[1, 1], [0, 1]]}, [0, 1])


def test_criteria_over_sequences_and_batches(command, tmp_path, rng):
    tags, x = ["O", "B-X", "I-X"], [np.eye(3)[steps] * 5 for steps in ([1, 2, 0, 1], [0, 1])]
    names, labels = [["B-X", "I-X", "O", "O"], ["O", "B-X"]], [[2, 3, 1, 1], [1, 2]]
    path = write(tmp_path / "a.jsonl", prediction=x, label=names, text=[[2, 3], [2]], a=[[1, 0], [0, 1]])
    flags = "--criterion=CRF(3)", "--per-step", f"--classes={','.join(tags)}", "--metric=entity-f1"
    metrics, _ = scored(command, tmp_path, path, *flags)
    assert metrics["loss"] == pytest.approx(sdc.CRFCriterion(3).forward(*map(sdc.Sequences.from_list, (x, labels))))
    assert metrics["metrics"] == {"entity-f1": 0.8}
    metrics, _ = scored(command, tmp_path, path, "--criterion=ctc", "--label-col=text", "--metric=cer")
    assert metrics["metrics"] == {"cer": pytest.approx(1 / 3)}
    flags = "--criterion=InfoNCE(1)", "--prediction-col=a", "--prediction-col=a", "--label-col="
    with pytest.raises(ValueError, match="pass --batch-size"):
        scored(command, tmp_path, path, *flags)
    assert scored(command, tmp_path, path, *flags, "--batch-size=2")[0]["loss"] == pytest.approx(np.log1p(1 / np.e))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["acuracy"], "no metric 'acuracy'; perhaps Top1Accuracy"),
        (["auc", "auc"], "twice"),
        (["entity-f1"], "pass them as --classes"),
        (["top-k-accuracy"], "its options are k"),
        (["__import__('os')"], "no metric"),
    ],
)
def test_a_bad_metric(texts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        metric_text.parse("evaluate", texts)
