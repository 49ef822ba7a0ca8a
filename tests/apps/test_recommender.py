"""The recommender: its network, its lists, its folder, and the job on Spark."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import sparkdl_criteria as sdc
from sparkdl_criteria.apps.recommender import Recommender, events, ids, job, kernels
from sparkdl_criteria.apps.recommender.catalog import Catalog
from sparkdl_criteria.apps.recommender.negatives import NO_NEGATIVES, by_popularity
from sparkdl_criteria.apps.recommender.network import new_network
from sparkdl_criteria.apps.recommender.top_k import Seen
from sparkdl_criteria.apps.recommender.training import Model, Recipe
from sparkdl_criteria.core.context import Context
from sparkdl_criteria.core.sequences import offsets_of

FIXTURE = Path(__file__).parents[1] / "fixtures" / "recommender-1"


def from_public_layers(network, width):
    """The same function of [users, items], with a table for each part of a row and a row for each pair."""

    def looked_up(columns):
        tables = sdc.ParallelTable()
        for weight in (network.users.weight[:, columns], network.items.weight[:, columns]):
            tables.add(sdc.LookupTable(*weight.shape, index_base=0, init_weight=weight))
        return sdc.Sequential().add(tables)

    terms = sdc.ConcatTable().add(looked_up(slice(width)).add(sdc.DotProduct()).add(sdc.Reshape([1], True)))
    terms.add(looked_up(slice(-1, None)).add(sdc.CAddTable()))
    if network.tower:
        terms.add(tower := looked_up(slice(width, -1)).add(sdc.CAddTable()))
        for weight in network.tower:
            tower.add(sdc.ReLU()).add(sdc.Linear(*weight.shape[::-1], with_bias=False, init_weight=weight.value))
    return sdc.Sequential().add(terms).add(sdc.CAddTable())


@pytest.mark.parametrize(("hidden", "negatives"), [(0, 0), (5, 3), (165, 8)])
def test_the_network_equals_its_public_layers(rng, hidden, negatives):
    network, width = new_network(4, 9, 19, hidden, by_popularity(negatives, np.arange(1, 10)), 0.5, 0), 19
    network.items.weight[:, -1], network.users.weight[:, -1] = rng.normal(size=9), rng.normal(size=4) * (not negatives)
    users, items, reference = rng.integers(3, size=12), rng.integers(9, size=12), from_public_layers(network, width)
    scores, saved = network._call([users, items], Context(batched=True, keys=np.arange(12, dtype=np.uint64)))
    pairs = [users.repeat(1 + negatives), saved.by_user.pairs.items]
    np.testing.assert_allclose(scores.reshape(-1, 1), reference.forward(pairs), atol=1e-6)

    grad = rng.normal(size=scores.shape).astype(np.float32)
    grad -= grad.mean(axis=1, keepdims=True) * bool(negatives)  # As that of a softmax.
    reference.backward(pairs, grad.reshape(-1, 1))
    parts = reference.get_gradients()
    network.zero_grad_parameters()
    network._call_backward([users, items], saved, grad, False)
    network._finish_backward(replicated=True)
    for k, (table, rows) in enumerate([(network.users, users), (network.items, items)]):
        penalty = 0.5 * np.bincount(rows, minlength=table.n_index)[:, None] / 12 * table.weight
        expected = np.hstack([parts[k], *parts[4 + k : 5 + k], parts[2 + k]]) + penalty
        np.testing.assert_allclose(np.asarray(table.grad_weight), expected, atol=1e-5)
    for ours, expected in zip(network.tower, parts[6:], strict=True):
        np.testing.assert_allclose(ours.grad, expected, atol=1e-5)
    with pytest.raises(ValueError, match=r"is 9, expected an id in 0\.\.8"):
        network.forward([np.array([0]), np.array([9])])


def test_negatives_follow_the_counts_and_the_scores_make_up_for_it():
    """The mean count is 160, so the pool has a tenth of each count, rounded up."""
    negatives, drawn = by_popularity(5, np.array([1, 95, 144, 400])), np.full((4000, 6), 2)
    kernels.draw_negatives(np.arange(4000, dtype=np.uint64), negatives.pool, drawn)
    copies = np.array([1, 10, 15, 40])
    np.testing.assert_allclose(np.bincount(drawn[:, 1:].ravel()) / 20_000, copies / copies.sum(), atol=0.01)
    assert (drawn[:, 0] == 2).all()
    network, pairs = new_network(1, 4, 2, 2, negatives, 0, 0), (np.zeros(4), np.arange(4))
    gains = network.for_ranking().pair_scores(*pairs) - network.pair_scores(*pairs)
    np.testing.assert_allclose(gains, np.log(copies), atol=1e-6)


def test_ids_are_found_by_their_bytes():
    known = ids.distinct(pa.array(["7", "é", "007", "Z", "a", "7"]))
    assert known.to_pylist() == ["007", "7", "Z", "a", "é"]
    wanted = pa.array(["é", "07", None, "007", "", "ü", "a", "7"])
    assert ids.numbers(known, wanted).tolist() == [4, -1, -1, 0, -1, -1, 3, 1]


@pytest.mark.parametrize(("n_users", "hidden"), [(520, 0), (5, 4)])
def test_the_top_k_is_that_of_brute_force(rng, n_users, hidden):
    """There are several tiles of users and of items, some items tie, and one user has only three left."""
    network, has = new_network(n_users, 1100, 7, hidden, NO_NEGATIVES, 0, 0), rng.random((n_users, 1100)) < 0.2
    network.items.weight[:, -1], network.users.weight[:, -1] = rng.normal(0, 0.01, 1100), rng.normal(size=n_users)
    network.items.weight[1050:], has[3] = network.items.weight[:50], np.arange(1100) % 500 != 0
    users, items = (pa.array([f"{k:04}" for k in range(n)], pa.large_string()) for n in has.shape)
    seen = Seen(offsets_of(has.sum(axis=1)), has.nonzero()[1].astype(np.int32))
    model = Recommender(network, Catalog(users, items, seen, has.sum(axis=0), None))
    scores = from_public_layers(network, 7).forward(list(np.indices(has.shape).reshape(2, -1))).reshape(has.shape)
    scores[has] = -np.inf

    best = model._ranking(np.arange(n_users), 20)
    np.testing.assert_allclose(best.scores, -np.sort(-scores)[:, :20], atol=1e-6)
    listed = best.items >= 0
    np.testing.assert_allclose(np.take_along_axis(scores, best.items, 1)[listed], best.scores[listed], atol=1e-6)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in best.items)
    if not hidden:
        ties = (best.scores[:, 1:] == best.scores[:, :-1]) & listed[:, 1:]
        assert (np.diff(best.items)[ties] > 0).sum() == ties.sum() > 0
    assert sorted(item for item, _ in model.recommend("0003")) == ["0000", "0500", "1000"]
    assert model.recommend("0004", 20) == list(zip(items.take(best.items[4]).to_pylist(), best.scores[4], strict=True))
    popular = items.take(np.argsort(-has.sum(axis=0), kind="stable")[:3]).to_pylist()
    assert model.recommend("4", 3) == [(item, None) for item in popular]


def test_the_folder_of_version_1(tmp_path):
    model, expected = Recommender.load(FIXTURE), json.loads((FIXTURE / "expected.json").read_text("utf-8"))
    for user, (items, ratings) in expected.items():
        assert [item for item, _ in model.recommend(user)] == items
        np.testing.assert_allclose([score for _, score in model.recommend(user)], ratings, rtol=1e-5)
        np.testing.assert_allclose(model.score(user, items), ratings, rtol=1e-5)
    assert model.score("nobody", ["nothing"]) == [model._catalog.scale.mean]
    model._save(tmp_path)
    for name in ("recommender.json", "recommender.safetensors"):
        assert (tmp_path / name).read_bytes() == (FIXTURE / name).read_bytes()
    with pytest.raises(TypeError, match="user is 7, expected a string"):
        model.recommend(7)
    with pytest.raises(ValueError, match="k is 1001"):
        model.recommend("007", 1001)


def test_a_damaged_folder_is_refused(tmp_path):
    model = Recommender.load(FIXTURE)
    model._catalog.seen.items[-1] = 1000
    model._save(tmp_path)
    with pytest.raises(ValueError, match="its seen.items are not"):
        Recommender.load(tmp_path)
    shutil.copy(FIXTURE / "recommender.json", tmp_path)
    with pytest.raises(ValueError, match="recommender.safetensors is damaged or from another run"):
        Recommender.load(tmp_path)
    (tmp_path / "recommender.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="recommender.safetensors is missing"):
        Recommender.load(tmp_path)


def test_the_split_holds_out_each_users_last_item(spark):
    rows = [
        ("a", "x", 1.0, 1.0),
        ("a", "y", 2.0, 2.0),
        ("a", "x", 3.0, 3.0),
        ("a", "z", 4.0, 0.0),
        ("b", "x", 5.0, 9.0),
    ]
    found = events.split(spark.createDataFrame(rows, "user string, item string, rating float, time double"))
    assert sorted(map(tuple, found.select("user", "item", "rating", "held_out", "repeats", "later").collect())) == [
        ("a", "x", 3, True, 1, 0),
        ("a", "y", 2, False, 0, 0),
        ("a", "z", 4, False, 0, 1),
        ("b", "x", 5, False, 0, 0),
    ]


def test_lists_on_spark_are_those_of_one_user(spark):
    model = Recommender.load(FIXTURE)
    df = spark.createDataFrame([("007", 1), ("7", 2), ("new", 3), (None, 4)], "who string, n int").repartition(5)
    rows = sorted(model.transform(df, "who", k=2).collect(), key=lambda row: row.n)
    assert [row.is_new_user for row in rows] == [False, False, True, True]
    assert [list(map(tuple, row.recommendations)) for row in rows] == [model.recommend(r.who or "", 2) for r in rows]
    everyone = {row.user: list(map(tuple, row.recommendations)) for row in model.recommend_all(spark, 3).collect()}
    assert everyone == {user: model.recommend(user, 3) for user in model._catalog.users.to_pylist()}


def some_events(rng, count=300):
    pairs = rng.choice(20 * 30, count, replace=False)
    users, items = [f"{pair // 30:03}" for pair in pairs], [f"i{pair % 30}" for pair in pairs]
    return pd.DataFrame({"user": users, "item": items, "rating": 1.0 + pairs % 5, "time": np.arange(count)})


@pytest.mark.slow
def test_workers_and_partitions_change_nothing(spark, rng):
    """Many times are equal, so that hashes also choose the held-out events."""
    given = some_events(rng).drop(columns="rating").assign(time=np.arange(300) // 100)
    recipe = Recipe(Model.NCF, 4, negatives=3, epochs=2, batch_size=64)
    one, many = spark.createDataFrame(given).coalesce(1), spark.createDataFrame(given[::-1]).repartition(5)
    runs = [
        job.train(df, None, recipe, job.Settings(workers=workers, virtual_workers=virtual))
        for df, workers, virtual in [(one, 1, None), (many, 2, None), (one, 1, 2)]
    ]
    alone, shared, virtual = (np.concatenate(model._network.get_weights(), axis=None) for model, _ in runs)
    np.testing.assert_allclose(shared, alone, atol=1e-5)
    np.testing.assert_array_equal(virtual, shared)
    assert len({(figures["hit_ratio"], figures["ndcg"]) for _, figures in runs}) == 1
    later = given.groupby("user").time.rank(method="min", ascending=False) - 1
    # The held-out event is one of a user's latest, and does not count as later.
    weights = (1 + np.maximum(later - 1, 0) / 10) ** -0.5
    assert runs[0][1]["history"][0]["targets"] == pytest.approx(weights.sum() - 20)


@pytest.mark.slow
def test_train_and_predict_on_files(command, rng, tmp_path):
    given = some_events(rng).replace("i3", "<b>")
    given.loc[len(given)] = "000", "rare", 2.0, 1000
    given.to_csv(ratings := tmp_path / "ratings.csv", index=False)
    saved = tmp_path / "model"
    printed = command("train-recommender", "--train", ratings, "--out", saved, "--width=4", "--top-k=5")
    figures, model = json.loads((saved / "metrics.json").read_text()), Recommender.load(saved)
    assert f"RMSE       {figures['rmse']:#.4g}" in printed
    assert (figures["valid_events"], figures["valid_unknown_events"], figures["train_events"]) == (20, 1, 281)
    assert "<b>" not in (saved / "report.html").read_text("utf-8")

    last = given.groupby("user").tail(1)
    training, items = given.drop(last.index), sorted(set(given["item"]) - {"rare"})
    predicted = [model.score(row.user, [row.item])[0] for row in last.itertuples()]
    assert figures["rmse"] == pytest.approx(sdc.RMSE()(predicted, last.rating.to_numpy()))
    assert figures["rmse"] < training.rating.std() / 2
    has = pd.crosstab(training.user, training["item"]).loc[last.user, items].to_numpy() > 0
    relevant = (last["item"].to_numpy()[:, None] == items) * 1.0
    ours = model._network.tile_scores(last.user.astype(int).to_numpy(), slice(None))
    for prefix, scores in (("", ours), ("baseline_", has.sum(axis=0) - np.arange(len(items)) / 100)):
        for name, metric in (("hit_ratio", sdc.HitRatio(5)), ("ndcg", sdc.NDCG(5))):
            assert figures[prefix + name] == pytest.approx(metric(np.where(has, -1e9, scores), relevant))

    (users := tmp_path / "users.csv").write_text("Name;UserID\nAda;007\nBo;7\n")
    printed = command("predict", "--model", saved, "--input", users, "--out", tmp_path / "some", "--top-k=3")
    assert "New users 1," in printed
    some = pd.read_parquet(tmp_path / "some").sort_values("Name")
    assert some.drop(columns="recommendations").to_numpy().tolist() == [["Ada", "007", False], ["Bo", "7", True]]
    assert [[entry["item"] for entry in found] for found in some.recommendations] == [
        [item for item, _ in model.recommend(user, 3)] for user in some.UserID
    ]
    for out, flags in ((tmp_path / "all", []), (tmp_path / "of-events", ["--input", ratings])):
        command("predict", "--model", saved, "--out", out, "--top-k=30", *flags)
        lists = pd.read_parquet(out).set_index("user").recommendations
        assert lists.index.is_unique
        unseen = {user: set(items) - set(own) for user, own in given.groupby("user")["item"]}
        assert {user: {entry["item"] for entry in found} for user, found in lists.items()} == unseen


@pytest.mark.slow
def test_the_example_is_learnt(spark, submit, tmp_path):
    """The reference knows each user's genre and the probabilities by which the events were made."""
    result = submit("train_recommender", "--out", tmp_path)
    assert result.returncode == 0, result.stdout
    figures = json.loads((tmp_path / "metrics.json").read_text())
    rows = events.split(events.example(spark)).toPandas()
    has, last = pd.crosstab(rows.user, rows["item"]), rows[rows.held_out].sort_values("user")
    genre, place = has.columns.str.extract(r"genre(\d)-item(\d+)").astype(int).to_numpy().T
    is_own = has.index.str[-1].astype(int).to_numpy()[:, None] == genre
    chances = np.where(is_own, 0.82, 0.02) * (np.sqrt(place + 1) - np.sqrt(place))
    relevant = last["item"].to_numpy()[:, None] == has.columns.to_numpy()
    best = sdc.NDCG(10)(np.where((has > 0) & ~relevant, -1, chances), relevant * 1.0)
    assert figures["ndcg"] > 0.8 * best > 2 * figures["baseline_ndcg"] > 0
    assert [item[:6] for item, _ in Recommender.load(tmp_path).recommend("user7", k=2)] == ["genre7", "genre7"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train-recommender --out a --learning-rate nan", "--learning-rate is nan"),
        ("train-recommender --out a --recency -1", "--recency is -1.0, expected a number from 0 to 4"),
        ("train-recommender --out a --train b --valid c --train-on-all", "--train-on-all holds nothing out"),
        ("train-recommender --out a --implicit --rating-col stars", "--implicit reads no ratings"),
        ("predict --out a --model .", "Missing option '--input'"),
        ("predict --out a --model . --input b --top-k 3", "--top-k and --columns are for a recommender"),
    ],
)
def test_flags_that_contradict_each_other(command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        command(*arguments.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("train", "valid", "message"),
    [
        (["a x", "b y"], None, "no user has two items.*--train-on-all"),
        (["a x", "b y"], ["a x"], "every pair .* is in --train too"),
        (["a x", "b y"], ["A y"], "no event of --valid has both a user and an item of training"),
        (["a x", "a y"], None, "every event to train on has the item"),
    ],
)
def test_events_that_would_give_no_score_are_refused(spark, train, valid, message):
    frames = [
        rows and spark.createDataFrame(map(str.split, rows), "user string, item string") for rows in (train, valid)
    ]
    with pytest.raises(ValueError, match=message):
        job.train(*frames, Recipe(), job.Settings())
