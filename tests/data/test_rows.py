import csv
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from offramp.data.formats import rereadable
from offramp.data.labels import gold_scores
from offramp.data.lines import Piped
from offramp.data.rows import Row, parse_columns, read_rows, source_of
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.errors import OfframpError
from offramp.runtime.inputs.parsing import Text

EXPECTED = [("good, really", "a"), ("café", "b")]
CLEAN = 'text,label\n"good, really",a\ncafé,b\n'
JSONL = '{"text": "good, really", "label": "a"}\n{"text": "caf\\u00e9", "label": "b"}\n'


def read(tmp_path, name, content, *columns):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path, parse_columns(columns)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("cr.csv", CLEAN.replace("\n", "\r")),
        ("semicolons.csv", "text;label\ngood, really;a\ncafé;b"),
        ("case.CSV", CLEAN.replace("text,label", " Text ,LABEL")),
        ("blank.csv", "\n" + CLEAN.replace("a\n", "a\n\n,\n") + " \n"),
        ("title.csv", "Reviews, March\n,\n" + CLEAN),
        ("joined.csv", CLEAN.replace("café", "text,label\ncafé")),
        ("excel.csv", "sep=,\n" + CLEAN.replace("\n", ",,\n")),
        ("spaced.csv", 'label, text\na, "good, really"\nb, café\n'),
        ("tabs.tsv", "text\tlabel\ngood, really\ta\ncafé\tb\n"),
        ("zipped.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)),
        ("clean.jsonl", JSONL),
        ("untidy.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace("text", "Text")),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [(row.input.text, row.label) for row in read(tmp_path, name, content)] == EXPECTED


def test_parquet(tmp_path):
    table = pyarrow.table({"Text": ["good, really", "café"], "label": ["a", "b"], "id": [7, 8]})
    pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
    rows = list(read_rows(tmp_path / "d.parquet", {}))
    assert [(row.input.text, row.label) for row in rows] == EXPECTED
    assert [row.id for row in rows] == [7, 8]


def test_txt_is_a_row_a_line(tmp_path):
    rows = read(tmp_path, "d.txt", 'text\r\n\r\n"a", b\u2028c\n')
    assert [row.input.text for row in rows] == ["text", '"a", b\u2028c']


def test_columns_can_be_mapped_and_ignored(tmp_path):
    content = "Sentence 1,s2,label\na,b,x\n"
    (row,) = read(tmp_path, "d.csv", content, "text=sentence 1", "text_pair=S2", "label=")
    assert (row.input, row.label) == (Text("a", "b"), None)


def test_a_number_is_text(tmp_path):
    assert read(tmp_path, "d.jsonl", '{"text": 1984}')[0].input.text == "1984"


@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\t")), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t|"),
)
def test_any_text_survives_a_spreadsheet(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([("id", "text"), *enumerate(texts)])
    assert [row.input.text for row in read_rows(path, {})] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", "", "has no rows"),
        ("d.csv", "text,label\n", "has no rows"),
        ("d.jsonl", "\n\n", "has no rows"),
        ("d.xlsx", "x", "unknown file type"),
        ("d.csv", "review,label\na,b\n", "no column 'text'.*review,label.*--column"),
        ("d.jsonl", '{"review": "a"}', "line 1: no column 'text' among review"),
        ("d.jsonl", JSONL + '{"text": "a', "line 3: not valid JSON"),
        ("d.jsonl", JSONL + '["a"]', "line 3: expected one JSON object"),
        ("d.jsonl", JSONL + '{"text": null}', "line 3: the text is null"),
        ("d.jsonl", JSONL + '{"text": ["a"]}', "line 3: expected a string, got list"),
        ("d.jsonl", JSONL + '{"text": "\\ud800"}', "line 3 has a lone surrogate"),
        ("d.csv", CLEAN + '"two\nlines",a\nyes, but,a\n', "line 6: 3 field.* header of 2"),
        ("d.csv", CLEAN + "cut short", "line 4: 1 field.* header of 2"),
        ("d.csv", "body,kind\nhi,photo\nbye,text\nyes,film\n", "no column 'text'"),
        ("d.tsv", 'id\ttext\n1\t"a\n2\tb\n3\tc"\n', "line 2: broken quoting"),
        ("d.jsonl", '{"text": NaN}', "line 1: the text is null"),
        ("d.csv", CLEAN + '"never closed,a\nb,c\n', "line 4: broken quoting"),
        ("d.csv", "text,TEXT\na,b\n", "two columns are named 'text'"),
        ("d.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("d.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("d.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot read"),
        ("d.parquet", "text", "as Parquet"),
        pytest.param("d.jsonl", json.dumps({"text": "a" * 1_000_001}), "the limit", id="text"),
        pytest.param("d.txt", "a" * 17_000_000, "line 1: over", id="line"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, message):
    with pytest.raises(OfframpError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_a_mapped_column_must_exist(tmp_path):
    with pytest.raises(OfframpError, match="no column 'second'"):
        read(tmp_path, "d.csv", CLEAN, "text_pair=second")
    with pytest.raises(OfframpError, match="FIELD=COLUMN"):
        parse_columns(["review"])


def gold(task, *labels, names=("No", "Yes", "Maybe")):
    return gold_scores([Row(Text(""), "line 1", label) for label in labels], task, names)


def test_labels_by_name_or_position():
    assert gold("classification", "yes", 1, "1", 1.0, "Maybe").argmax(1).tolist() == [1, 1, 1, 1, 2]
    assert np.isnan(gold("classification", None)).all()
    with pytest.raises(OfframpError, match="line 1: label 'ja' is not among the model's: No, Yes"):
        gold("classification", "ja")


def test_label_sets():
    forms = [["no", "Maybe"], "No; Maybe", [0, 2], [1, 0, 1], "[1.0, 0.0, 1.0]", "['No', 'Maybe']"]
    assert gold("multi-label", *forms).tolist() == [[1, 0, 1]] * len(forms)
    assert gold("multi-label", []).tolist() == [[0, 0, 0]]


def test_a_decimal_comma_is_not_guessed():
    assert gold("regression", "3.5", names=["score"]).tolist() == [[3.5]]
    with pytest.raises(OfframpError, match="'3,5' is not a number"):
        gold("regression", "3,5", names=["score"])


def test_true_and_false_are_the_labels_1_and_0():
    forms = [True, "True", "FALSE", False]
    assert gold("classification", *forms, names=("no", "yes")).argmax(1).tolist() == [1, 1, 0, 0]
    assert gold("classification", True, names=("true", "false")).argmax(1).tolist() == [0]
    assert (
        gold("multi-label", [True, False, True], "[True, False, True]").tolist() == [[1, 0, 1]] * 2
    )
    with pytest.raises(OfframpError, match="label True is not among"):
        gold("classification", True)


@pytest.mark.parametrize(
    "content",
    [
        ",body,kind\n0,old ship,email\n1,red port,text\n2,new city,phone\n",
        "body,kind\nhi,photo\n\nbye,text\nyes,film\n",
        "body,kind,\nhi,text,x\nbye,film,y\n",
        "body;from;to\nhi;image;film\nbye;text;image\n",
        "body,tags\nhi,a|text|b\nbye,c|d|e\n",
        "body\nhello\ntext\nworld\n",
        'body\n"two\n\ntext\nlines"\n',
        ",body\n0,text\n1,more\n",
    ],
)
def test_a_row_of_data_is_never_taken_for_the_header(tmp_path, content):
    with pytest.raises(OfframpError, match=r"no column 'text'.*--column"):
        read(tmp_path, "d.csv", content)


def test_the_first_header_counts_whatever_it_calls_the_input(tmp_path):
    rows = read(tmp_path, "d.csv", "question,context,kind\nwho,Ana,text\n")
    assert [row.input for row in rows] == [Text("who", "Ana")]
    (row,) = read(tmp_path, "d.csv", "Reviews, March\n\nbody,stars\nfine,5\n", "text=body")
    assert row.input == Text("fine")


TABS = "Text\tlabel\ngood, really\ta\ncafé\tb\n"
ARRAY = [{"text": text, "label": label} for text, label in EXPECTED]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("excel.txt", TABS),
        ("commas.txt", CLEAN),
        ("titled.txt", "Reviews\t\n\t\n" + TABS),
        ("titled_commas.txt", "Reviews\n\n" + CLEAN),
        ("survey.csv", "Question,How was your stay?\n\n" + CLEAN),
        ("report.csv", "Query,select 1,\nExported,today,\n,,\n" + CLEAN),
        ("array.json", json.dumps(ARRAY)),
        ("pretty.json", "\ufeff\n" + json.dumps(ARRAY, indent=2)),
        ("twice.csv", 'x,text,X,label\n1,"good, really",2,a\n3,café,4,b\n'),
    ],
)
def test_more_files_as_people_save_them(tmp_path, name, content):
    assert [(row.input.text, row.label) for row in read(tmp_path, name, content)] == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.txt", "sentence\tstars\nfine\t5\n", "no column 'text'"),
        ("d.tsv", 'text\n"a\nb\nc"\n', "line 2: broken quoting"),
        ("d.json", '[{"text": "a"},\n{"text": }]', "line 2: not valid JSON"),
        ("d.txt", "id, sentence\n1, fine\n", "no column 'text'"),
        ("d.json", '[["text", "label"], ["a", "b"]]', "begins with a header"),
        ("d.csv", "query,documents\na,b\n", "must be a list of texts"),
        ("d.json", '[{"text": "a"}, {}]', "item 2: no column 'text'"),
        ("d.jsonl", '{"query": "a", "documents": ["b"]}', "needs --task reranking"),
    ],
)
def test_more_bad_files(tmp_path, name, content, message):
    with pytest.raises(OfframpError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    "title",
    [
        "Reviews\n\n",
        "Our reviews\n",
        "Query\n\n",
        "Reviews of March 2025\nBy the shop\n",
        "sep=,\n",
    ],
)
def test_a_title_above_a_single_column(tmp_path, title):
    assert [row.input.text for row in read(tmp_path, "d.csv", title + "text\nfine\n")] == ["fine"]


@pytest.mark.parametrize("top", ["Reviews, March\n\ntext,stars\n", "By,Ana\ntext,stars,day\n"])
def test_a_title_above_columns_with_names_of_their_own(tmp_path, top):
    row = "fine" + ",5" * top.splitlines()[-1].count(",")
    assert [row.input.text for row in read(tmp_path, "d.csv", top + row)] == ["fine"]


@pytest.mark.parametrize("cell", ['"[""x"", ""y""]"', "\"['x', 'y']\"", "['x' 'y']"])
def test_a_list_of_documents_in_a_cell(tmp_path, cell):
    (path := tmp_path / "d.csv").write_text(f"query,documents\na,{cell}\n")
    assert [row.input.documents for row in read_rows(path, {}, Kind.QUERIES)] == [("x", "y")]


def test_a_stray_tab_leaves_a_txt_file_as_lines(tmp_path):
    assert len(read(tmp_path, "d.txt", "text, and a\tb\nc\n\td\ne\n")) == 4


def test_a_column_that_cannot_be_read_matters_only_if_it_is_used(tmp_path):
    never = pyarrow.array([2**62], pyarrow.timestamp("us"))
    for name in ("seen_at", "label"):
        table = pyarrow.table([["a"], never, [1], [2]], ["text", name, "x", "x"])
        pyarrow.parquet.write_table(table, tmp_path / "d.parquet")
        (row,) = read_rows(tmp_path / "d.parquet", {})
        assert row.input == Text("a")
        assert [row.input for row in read_rows(source_of(table), {})] == [Text("a")]
    with pytest.raises(OfframpError, match="cannot read the column 'label'"):
        gold_scores([row], "classification", ["no", "yes"])


def test_query_and_document_columns(tmp_path):
    (path := tmp_path / "d.csv").write_text("Query,Document\na,x\nb,y\na,z\n")
    found = [tuple(row.input)[:2] for row in read_rows(path, {}, Kind.QUERIES)]
    assert found == [("a", ("x", "z")), ("b", ("y",))]


@pytest.mark.parametrize(
    "content", [CLEAN, TABS, JSONL, json.dumps(ARRAY), "\ufeffgood, really\r\ncafé\r\n"]
)
def test_standard_input(tmp_path, monkeypatch, content):
    (path := tmp_path / "piped").write_bytes(content.encode())
    with path.open() as file:
        monkeypatch.setattr("sys.stdin", file)
        source = rereadable(Path("-"))
    for _ in range(2):
        assert [row.input.text for row in read_rows(source, {})] == ["good, really", "café"]


def test_a_piped_table_with_no_text_column_is_not_answered_whole():
    with pytest.raises(OfframpError, match="standard input has no column 'text'"):
        list(read_rows(Piped(["review,stars\n", "fine,5\n"]), {}))
    with pytest.raises(OfframpError, match="standard input has no column 'text'"):
        list(read_rows(Piped(["review,stars\n", '"two\n', 'lines",5\n', "fine,5\n"]), {}))
    assert len(list(read_rows(Piped(["[Review] fine, I say\n", "Well, no\n"]), {}))) == 2
