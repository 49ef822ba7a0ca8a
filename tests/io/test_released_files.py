"""Every kind of file that release 0.1.0 wrote opens whole, and its checkpoint continues."""

import copy
import json
import shutil

import numpy as np
import pytest
import released
import safetensors.numpy
from criterion_records import RECORDS
from pyspark.ml import PipelineModel
from pyspark.ml.tuning import TrainValidationSplit
from released import FIXTURES, FOLDER

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.language_model import LanguageModel
from sparkdl_criteria.apps.segmenter import Segmenter
from sparkdl_criteria.apps.tagger import Tagger
from sparkdl_criteria.io import config, fingerprint

EXPECTED = json.loads((FOLDER / "expected.json").read_text())


def configured(name):
    if name not in RECORDS:
        return released.optimizers()[name]
    criterion = RECORDS[name].criterion
    return copy.deepcopy(criterion).reset(seed=0) if criterion.get_weights() else criterion


@pytest.mark.parametrize("name", EXPECTED["outputs"])
def test_models(name):
    (built, x), loaded = released.models()[name], sdc.load(FOLDER / f"{name}.safetensors")
    np.testing.assert_allclose(loaded.forward(x), EXPECTED["outputs"][name], rtol=1e-5, atol=1e-6)
    built.forward(x)  # As when the fingerprint was taken: max_norm shrinks the rows that are looked up.
    assert fingerprint.describe(model=built) == EXPECTED["fingerprints"][name]


@pytest.mark.parametrize("name", [name for name in EXPECTED["fingerprints"] if name not in EXPECTED["outputs"]])
def test_the_fingerprints_in_checkpoints_stay(name):
    assert fingerprint.describe(value=configured(name)) == EXPECTED["fingerprints"][name]


@pytest.mark.parametrize("name", EXPECTED["configs"])
def test_criteria_and_optimizers_of_spark_ml_stages(name):
    stored = safetensors.numpy.load_file(FOLDER / "config-arrays.safetensors")
    arrays = {key.removeprefix(f"{name}|"): array for key, array in stored.items() if key.startswith(f"{name}|")}
    built = config.from_config(EXPECTED["configs"][name], arrays)
    assert fingerprint.describe(value=built) == EXPECTED["fingerprints"][name]
    assert json.loads(json.dumps(config.to_config(built)[0])) == json.loads(json.dumps(EXPECTED["configs"][name]))


@pytest.mark.parametrize("name", EXPECTED["totals"])
def test_encoded_totals(name):
    totals = configured(name).totals(*RECORDS[name].sample(np.random.default_rng(0), 6))
    stored = sdc.Totals._decode(np.array(EXPECTED["totals"][name]))
    assert (stored + totals).count == pytest.approx(2 * totals.count)
    assert stored.loss == pytest.approx(totals.loss, rel=1e-9)


def test_a_checkpoint_from_the_middle_of_an_epoch_continues(spark, tmp_path):
    run = released.train(spark, shutil.copytree(FOLDER / "checkpoint", tmp_path / "copy"), epochs=3)
    assert run.resumed_steps == 7
    losses = [[record["loss"], record["validation_loss"]] for record in run.history]
    np.testing.assert_allclose(losses, EXPECTED["run"]["losses"], rtol=1e-10)
    weights = np.concatenate([weight.ravel() for weight in run.model.get_weights() + run.criterion.get_weights()])
    np.testing.assert_allclose(weights, EXPECTED["run"]["weights"], rtol=0, atol=1e-10)


def test_spark_ml_stages(spark):
    df = spark.range(0, 3, 1, 1).selectExpr("array(double(id % 3), id / 24) features")
    rows = PipelineModel.load(str(FOLDER / "spark-ml" / "model")).transform(df).collect()
    np.testing.assert_allclose([[row.prediction, *row.rawPrediction] for row in rows], EXPECTED["pipeline"], rtol=1e-5)
    tuning = TrainValidationSplit.load(str(FOLDER / "spark-ml" / "tuning"))
    estimator = tuning.getEstimator().copy(*tuning.getEstimatorParamMaps())
    assert fingerprint.describe(value=estimator.getOptimizer()) == EXPECTED["fingerprints"]["sgd"]
    assert repr(estimator.getCriterion()) == "LinearCrossEntropyCriterion(input_size=4, n_classes=3)"
    assert repr(tuning.getEvaluator().getCriterion()) == "FocalCriterion()"


def test_the_folders_of_jobs():
    assert Tagger.load(FOLDER / "tagger").tag(["we", "can"]) == ["PRON", "AUX"]
    label = np.pad(np.full((8, 8), 9), 6)
    np.testing.assert_array_equal(Segmenter.load(FOLDER / "segmenter").segment(100 + 10 * label), label)
    scores = [
        LanguageModel.load(folder).score(["A fox ran"])
        for folder in (FOLDER / "language-model", FIXTURES / "language-model-1")
    ]
    assert scores[0] == scores[1]
