"""A table that is passed in Python is its rows, and never its column names."""

import numpy as np
import pandas
import pyarrow
import pytest

import offramp
from offramp import OfframpError, api
from offramp.data.rows import read_rows, source_of
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Query, parse_inputs
from tests import tiny

TEXTS = tiny.texts(30, seed=3)
TABLES = [dict, pandas.DataFrame, pyarrow.table, lambda x: {k: np.array(v) for k, v in x.items()}]


@pytest.mark.parametrize("table", TABLES)
def test_it_gives_what_its_rows_give(classifier, table):
    model = offramp.load(classifier.bundle, full=True)
    wanted = model.predict(TEXTS)
    given = table({"Text": TEXTS, "label": [tiny.LABELS.index(r.label) for r in wanted]})
    assert model.predict(given) == wanted
    found = api.evaluate(classifier.bundle, given)
    assert (found.rows, found.quality.original) == (30, 1)


def test_every_missing_value_of_pandas_is_missing():
    frame = pandas.DataFrame({"text": ["a", "b"], "group": pandas.array([7, None], "Int64")})
    frame["references"] = [np.array(["x", "y"]), np.nan]
    found = [(row.group, row.references) for row in read_rows(source_of(frame), {})]
    assert found == [("7", ["x", "y"]), (None, None)]


class Split(list):
    """As a dataset of the datasets library: it iterates as rows."""

    column_names = ("text",)


class Lazy:
    columns = ("text",)

    def __iter__(self):
        return iter(self.columns)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"train": Split([{"text": "a"}]), "test": Split()}, r"mapping of tables \(train, test\)"),
        ({"train": pandas.DataFrame({"text": ["a"]})}, "mapping of tables"),
        (pandas.DataFrame({"text": ["a"]}).to_dict(), "a list for each column"),
        ({"text": ["a", "b"], "label": [1]}, "equally long; text has 2, label has 1"),
        (pandas.DataFrame({"review": ["a"]}), "no column 'text' among review"),
        (pandas.DataFrame([["a", "b"]], columns=["text", "Text"]), "two columns are named"),
        (Lazy(), "cannot read a Lazy as a table"),
        (b"text", "got bytes"),
    ],
)
def test_what_is_no_table_of_inputs_is_refused(given, cause):
    with pytest.raises(OfframpError, match=cause):
        parse_inputs(given, Kind.TEXTS)
    with pytest.raises(OfframpError, match=cause):
        list(read_rows(source_of(given), {}))


def test_one_query_is_no_table_and_a_table_is_no_list_of_documents():
    assert parse_inputs({"query": "a", "documents": ["b"]}, Kind.QUERIES) == [Query("a", ("b",))]
    with pytest.raises(OfframpError, match="no list of documents"):
        parse_inputs([("a", pandas.DataFrame({"text": ["b"]}))], Kind.QUERIES)
