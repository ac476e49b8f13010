"""pandas, Polars and Arrow tables in `fit`, `evaluate`, `predict` and `pretrain`."""

import decimal
import pickle
import sys
import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import deeplayer as dl

COLUMNS = {
    "age": [31, 45, 22, 60, 38, 51],
    "income": [0.5, 1.25, -1.0, 2.0, 0.0, 0.75],
    "is_member": [True, False, True, True, False, False],
}
ARRAY, LABELS = np.array(list(COLUMNS.values()), np.float64).T.copy(), [0, 1, 0, 1, 1, 0]
REVERSED = dict(reversed(COLUMNS.items()))
LIBRARIES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame({n: pd.array(v) for n, v in columns.items()}),
    "pandas-arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda columns: pd.DataFrame(columns, dtype=object),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "record-batch": pa.record_batch,
}
each_library = pytest.mark.parametrize("make_table", LIBRARIES.values(), ids=LIBRARIES)


def make_model(seed=0):
    dl.seed(seed)
    return dl.Dense(3, 4) >> dl.ReLU() >> dl.Dense(4, 2)


def train(model, x, y=LABELS, **options):
    options = {"loss": dl.CrossEntropy, "batch_size": 6, "epochs": 2, "progress": False} | options
    return dl.fit(model, x, y, optimizer=dl.SGD(model), **options)


@each_library
def test_a_table_trains_as_its_array_and_columns_match_by_name(make_table):
    expected = train(make_model(), ARRAY, validation=(ARRAY, LABELS))
    model, y = make_model(), make_table({"label": LABELS})["label"]
    assert train(model, make_table(COLUMNS), y, validation=(make_table(REVERSED), y)) == expected
    np.testing.assert_array_equal(dl.predict(model, make_table(REVERSED)), model(ARRAY))
    result = dl.evaluate(model, make_table(REVERSED), y, loss=dl.CrossEntropy)
    assert result.loss == expected.validation_loss[-1]


@each_library
@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("age", None, "a missing value in row 4, column 'age'; drop the row"),
        ("is_member", None, "a missing value in row 4, column 'is_member'"),
        ("income", -np.inf, "-inf in row 4, column 'income'"),
    ],
)
def test_a_bad_value_is_named(make_table, column, value, message):
    columns = COLUMNS | {column: [*COLUMNS[column][:4], value, COLUMNS[column][5]]}
    with pytest.raises(ValueError, match=f"the validation x has {message}"):
        train(make_model(), ARRAY, validation=(make_table(columns), LABELS))


@each_library
def test_text_is_named(make_table):
    with pytest.raises(ValueError, match=r"'n/a' in row 2, column 'age'.*get_dummies"):
        train(make_model(), make_table(COLUMNS | {"age": ["31", "45", "n/a", "6", "3", "5"]}))
    with pytest.raises(ValueError, match=r"the training y has 'a' in row 0.*np.unique"):
        train(make_model(), ARRAY, make_table({"label": list("ababab")})["label"])


def test_a_row_is_also_named_by_its_index():
    table = pd.DataFrame({"a": [1.0, None]}, index=["first", "second"])
    with pytest.raises(ValueError, match=r"row 1 \(index 'second'\), column 'a'"):
        dl.predict(dl.Identity(), table)


def test_values_are_exact():
    ids = pl.DataFrame({"user": [2**53 + 1], "is_new": [True]})
    assert dl.predict(dl.Identity(), ids).tolist() == [[2**53 + 1, 1]]
    prices = {"price": [decimal.Decimal("1.25")]}
    for make_table in (pd.DataFrame, pl.DataFrame, pa.table):
        assert dl.predict(dl.Identity(), make_table(prices)).tolist() == [[1.25]]


def test_sparse_dummies_are_numbers():
    dummies = pd.get_dummies(pd.DataFrame({"size": [2.5, 3], "kind": ["b", "a"]}), sparse=True)
    assert dl.predict(dl.Identity(), dummies).tolist() == [[2.5, 0, 1], [3, 1, 0]]


def test_names_follow_the_weights(tmp_path):
    model, table = make_model(), pd.DataFrame(REVERSED)
    train(model, pd.DataFrame(COLUMNS), checkpoint=tmp_path / "run")
    dl.save(tmp_path / "model", model)
    copies = [make_model(1), make_model(2), pickle.loads(pickle.dumps(model))]
    dl.load(tmp_path / "model", copies[0])
    dl.load(tmp_path / "run", copies[1])
    for each in (*copies, model.frozen() >> dl.Identity()):
        np.testing.assert_array_equal(dl.predict(each, table), model(ARRAY))
    with pytest.raises(ValueError, match=r"lacks columns \['age'\], and has the unknown.*'years'"):
        dl.predict(copies[0], table.rename(columns={"age": "years"}))


def test_a_refused_table_leaves_no_names():
    model = make_model()
    with pytest.raises(ValueError, match="shape"):
        train(model, pd.DataFrame(COLUMNS).assign(label=LABELS))
    assert len(train(model, pd.DataFrame(COLUMNS)).loss) == 2


def test_targets_parts_and_iterables_match_by_name():
    tables, model = (
        [pl.DataFrame(COLUMNS), pl.DataFrame(REVERSED)],
        dl.Select("a") >> dl.Dense(3, 3),
    )
    options = {"loss": dl.MSE, "batch_size": None}
    train(model, [({"a": table}, table) for table in tables], None, **options)
    expected = dl.evaluate(model, {"a": ARRAY}, ARRAY, loss=dl.MSE)
    assert (
        dl.evaluate(model, dl.Batches({"a": tables[1]}, tables[1], size=6), loss=dl.MSE) == expected
    )


def test_pretrain_matches_by_name():
    table, rbm = pd.DataFrame({"a": [True] * 4, "b": [0, 0, 0, 1]}), dl.RBM(2, 3)
    dl.pretrain(rbm, table, epochs=1, progress=False)
    np.testing.assert_array_equal(dl.predict(rbm, table[["b", "a"]]), rbm(table.to_numpy(float)))


@pytest.mark.slow
def test_conversion_takes_one_copy():
    table = pd.DataFrame(np.ones((400_000, 10))).astype({0: "Int64", 5: bool})
    tracemalloc.start()
    batches = dl.Batches(table, size=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.4 * batches.arrays.data[0].nbytes


def test_the_way_out_is_named(monkeypatch):
    with pytest.raises(ValueError, match="collect"):
        dl.predict(make_model(), pl.LazyFrame(COLUMNS))
    monkeypatch.setitem(sys.modules, "narwhals", None)
    with pytest.raises(ImportError, match="pip install narwhals"):
        dl.predict(make_model(), pd.DataFrame(COLUMNS))


@pytest.mark.parametrize("make_table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_direct_call_refuses_reordered_columns(make_table):
    train(model := make_model(), make_table(COLUMNS))
    step = dl.TrainingStep(model, dl.CrossEntropy, dl.SGD(model))
    loss = dl.CrossEntropy(LABELS)
    for call in (
        model,
        dl.compile(model),
        lambda x: step(x, LABELS),
        lambda x: model.learn(x, loss),
    ):
        with pytest.raises(ValueError, match=r"trained on the columns \['age'.*got \['is_member'"):
            call(make_table(REVERSED))


def test_a_direct_call_takes_columns_in_the_order_of_training():
    table = pd.DataFrame(COLUMNS, dtype=float)
    train(model := make_model(), table)
    np.testing.assert_allclose(model(table), model(ARRAY), rtol=1e-5)
