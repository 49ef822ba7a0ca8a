"""Properties of the serialiser, on random models, criteria and optimizers."""

import copy
import json

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from models import branches, chain

import sparkdl_criteria as sdc
from sparkdl_criteria.io import config, fingerprint, model_file

SIZE = 3
fractions = st.floats(0.01, 0.9)
regularizers = st.none() | st.builds(sdc.L1L2Regularizer, fractions, fractions)
linears = st.builds(sdc.Linear, st.just(SIZE), st.just(SIZE), st.booleans(), regularizers)


def containers_of(inner):
    """Each keeps the shape [batch, SIZE]. The last uses one layer twice."""
    several = st.lists(inner, min_size=1, max_size=3)
    return (
        several.map(lambda layers: chain(*layers))
        | several.map(lambda layers: chain(branches(sdc.ConcatTable, *layers), sdc.CAddTable()))
        | inner.map(lambda layer: chain(layer, sdc.Identity(), layer))
    )


@st.composite
def models(draw):
    leaves = linears | st.builds(sdc.Dropout, fractions) | st.builds(sdc.Identity)
    model = draw(st.recursive(leaves, containers_of, max_leaves=6)).reset(seed=draw(st.integers(0, 9)))
    model.set_weights([weight.astype(draw(st.sampled_from("fd"))) for weight in model.get_weights()])
    return model.evaluate()


def summed(parts):
    container = sdc.MultiCriterion()
    for part, weight in parts:
        container.add(part, weight)
    return container


def in_sequence(parts):
    schedule = sdc.SequentialSchedule()
    for part, steps in parts:
        schedule.add(part, steps)
    return schedule


class_weights = st.none() | st.lists(fractions, min_size=SIZE, max_size=SIZE)
label_criteria = st.recursive(
    st.builds(sdc.CrossEntropyCriterion, class_weights, st.booleans(), label_smoothing=fractions)
    | st.builds(sdc.MultiMarginCriterion, st.integers(1, 2), class_weights, fractions)
    | st.builds(sdc.SoftmaxWithCriterion, st.none() | st.just(255), st.sampled_from(["VALID", "FULL", "NONE"]))
    | st.builds(sdc.LinearCrossEntropyCriterion, st.just(SIZE), st.just(SIZE), with_bias=st.booleans()).map(
        lambda criterion: criterion.reset(seed=0)
    ),
    lambda inner: (
        st.lists(st.tuples(inner, fractions), min_size=1, max_size=3).map(summed)
        | st.builds(sdc.TransformerCriterion, inner, models())
    ),
    max_leaves=4,
)
criteria = (
    label_criteria
    | st.builds(sdc.TimeDistributedMaskCriterion, label_criteria)
    | st.builds(sdc.TimeDistributedMaskCriterion, label_criteria, st.sampled_from([0, -1, np.nan]))
    | st.builds(sdc.TimeDistributedCriterion, label_criteria, st.booleans(), fused=st.booleans())
)
steps = st.integers(1, 50)
schedules = st.recursive(
    st.builds(sdc.Step, steps, fractions) | st.builds(sdc.Cosine, steps) | st.builds(sdc.Warmup, fractions),
    lambda inner: st.lists(st.tuples(inner, steps), min_size=1, max_size=3).map(in_sequence),
    max_leaves=4,
)
optimizers = st.builds(sdc.Adam, fractions, beta1=fractions, learning_rate_schedule=st.none() | schedules) | st.builds(
    sdc.SGD, fractions, momentum=fractions, learning_rate_schedule=st.none() | schedules
)


def through_json(value):
    description, arrays = config.to_config(value)
    rebuilt = config.from_config(json.loads(json.dumps(description)), arrays)
    assert arrays == {}
    return rebuilt


def weights(value):
    return [(weight.dtype, weight.tobytes()) for weight in value.get_weights()]


@given(models() | criteria | optimizers)
def test_a_round_trip_keeps_the_repr_the_fingerprint_and_the_config(value):
    rebuilt = through_json(value)
    assert repr(rebuilt) == repr(value)
    assert fingerprint.describe(value=rebuilt) == fingerprint.describe(value=value)
    assert json.dumps(config.to_config(rebuilt).json) == json.dumps(config.to_config(value).json)


@given(model=models())
def test_a_model_file_keeps_weights_sharing_and_outputs(model, tmp_path_factory):
    model.save(file := tmp_path_factory.getbasetemp() / "random.safetensors")
    loaded, x = sdc.load(file), np.linspace(-1, 1, 2 * SIZE).reshape(2, SIZE)
    assert weights(loaded) == weights(model)
    assert len(list(loaded._members())) == len(list(model._members()))
    np.testing.assert_array_equal(loaded.forward(x), model.forward(x))


@given(criteria)
def test_a_criterion_keeps_its_weights_and_shares_none(criterion):
    before, rebuilt = weights(criterion), through_json(criterion)
    assert weights(rebuilt) == before
    for parameter in rebuilt._parameters():
        parameter.value += 1
    assert weights(criterion) == before


@given(optimizers)
def test_an_optimizer_keeps_its_learning_rates(optimizer):
    rebuilt = through_json(optimizer)
    assert [rebuilt._rate(step) for step in range(0, 160, 7)] == [optimizer._rate(step) for step in range(0, 160, 7)]


def slots(node):
    """Every (container, key) in a JSON value."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from slots(node[key])


@given(models() | criteria | optimizers, st.data())
def test_a_damaged_config_builds_only_public_classes_or_fails_as_damage(value, data):
    description, arrays = config.to_config(value)
    description = copy.deepcopy(description)
    container, key = data.draw(st.sampled_from(list(slots(description))))
    container[key] = data.draw(
        st.sampled_from([None, -1, 10**12, "os.system", "Layer", "Linear", [], {}, {"layer": 9}])
    )
    try:
        built = config.from_config(description, arrays)
    except (*model_file.DAMAGE, config.TooNew):
        return
    assert type(built).__name__ in sdc.__all__
