"""A row is the user's row, whether it comes in a file, a frame or a request."""

import json

import pandas
import pytest
from click.testing import CliRunner

import offramp
from offramp import OfframpError
from offramp.cli.commands import cli
from offramp.cli.run import rows_of
from offramp.data.lines import Piped
from offramp.data.rows import read_rows
from offramp.runtime.bundle.schema import Kind
from offramp.runtime.inputs.parsing import Query, Text, parse_inputs
from tests import FORMATS


def run(name, data, *options):
    line = ["run", FORMATS / name / "bundle", "--data", data, "--threads", 1, *options]
    done = CliRunner().invoke(cli, list(map(str, line)), catch_exceptions=False)
    return list(map(json.loads, done.stdout.splitlines()))


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("name", ["d.csv", "d.tsv", "d.csv.gz"])
def test_offsets_fit_the_cell(tmp_path, name, ending):
    texts = ["kan lora\r\nmist\r\n\r\nsuble ten", "   vora kan mist", " lon\nkara ten "]
    frame, separator = pandas.DataFrame({"text": texts}), "\t" if "tsv" in name else ","
    frame.to_csv(tmp_path / name, sep=separator, lineterminator=ending)
    wanted = offramp.load(FORMATS / "4-entities/bundle").predict(texts)
    spans = [[(x.start, x.end) for x in each.entities] for each in wanted]
    found = run("4-entities", tmp_path / name)
    assert [[(x["start"], x["end"]) for x in each["entities"]] for each in found] == spans
    assert all(spans)


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("d.csv", 'text\na\n""\nb\n', ["a", "", "b"]),
        ("d.csv", "text\r\n\r\na\r\n \r\nb\r\n\r\n\r\n", ["", "a", " ", "b"]),
        ("d.csv", "text,label\na,x\n,\nb,y\n,\n,\n", ["a", "", "b", "", ""]),
        ("d.csv", 'text\na\nb\n\n""\n\n', ["a", "b", "", ""]),
        ("d.csv", "text,label\na,x\ntext,label\nb,y\n", ["a", "text", "b"]),
        ("d.csv", "text,label\na,x\n\nb,y\n", ["a", "b"]),
        ("d.tsv", "text\tlabel\na\tx\n\t\nb\ty\n", ["a", "", "b"]),
        ("d.txt", "\na\r\n\r\nb\n\n", ["", "a", "", "b"]),
        ("-", "a\n\n\nb\n", ["a", "", "", "b"]),
        ("-", "text\na\n\nb\n", ["a", "", "b"]),
        ("d.jsonl", '{"text": "a"}\n\n{"text": "b"}\n', ["a", "b"]),
    ],
)
def test_an_empty_row_keeps_its_place_only_for_run(tmp_path, name, content, texts):
    (source := tmp_path / name).write_bytes(content.encode())
    source = Piped(content.splitlines(keepends=True)) if name == "-" else source
    assert [row.input.text for row in rows_of(Kind.TEXTS, (), (), source, {})] == texts
    assert [row.input.text for row in read_rows(source, {})] == ["a", "b"]


def test_it_is_answered_there_or_refused_by_its_line(tmp_path):
    (data := tmp_path / "d.csv").write_text('text\nkan lora\n""\nmist\n')
    wanted = offramp.load(FORMATS / "4/bundle").predict(["kan lora", "", "mist"])
    assert [x["score"] for x in run("4", data)] == pytest.approx([x.score for x in wanted])
    data.write_text("query,document\nkan,lora\n,\nkan,mist\n")
    assert len(run("5-ranking", data)) == 3
    data.write_text("query,documents\nkan,['lora']\n,\nkan,['mist']\n")
    with pytest.raises(OfframpError, match="line 3"):
        run("5-ranking", data)
    data.write_text("image\n\nd.csv\n")
    with pytest.raises(OfframpError, match="line 2: the image's cell is empty"):
        run("4-images", data)


def test_padding_at_the_end_never_stops_a_run(tmp_path):
    (data := tmp_path / "d.csv").write_text("text,label\nkan,a\n,\n")
    assert len(run("4", data)) == 2
    assert len(run("7-pruned-decoder", data)) == 1
    data.write_text('text\nkan\n""\n')
    with pytest.raises(OfframpError, match="line 3"):
        run("7-pruned-decoder", data)
    data.write_text("query,document\nkan,lora\n,\n,\n")
    assert len(run("5-ranking", data)) == 3
    data.write_text("query,documents\nkan,['lora']\n,\n")
    assert len(run("5-ranking", data)) == 1
    data.write_text("image,id\nd.csv,1\n,\n")
    assert len(list(rows_of(Kind.IMAGES, (), (), data, {}))) == 1


@pytest.mark.parametrize("name", ["d.csv", "d.jsonl", "d.parquet"])
def test_a_row_names_its_prompt(tmp_path, name):
    frame = pandas.DataFrame({"text": ["lora mist"] * 2, "prompt_name": ["query", None]})
    if name == "d.jsonl":
        frame.to_json(tmp_path / name, orient="records", lines=True)
    else:
        getattr(frame, "to_" + name[2:])(tmp_path / name)
    model = offramp.load(FORMATS / "7-embedding/bundle")
    prompted, bare = (model.embed(["lora mist"], prompt_name=x)[0] for x in ("query", None))
    assert prompted != pytest.approx(bare, abs=1e-3)
    wanted = [pytest.approx(each, abs=1e-5) for each in (prompted, bare)]
    assert [x["embedding"] for x in run("7-embedding", tmp_path / name)] == wanted
    assert model.embed(frame).tolist() == model.embed(frame.to_dict("records")).tolist() == wanted
    found = run("7-embedding", tmp_path / name, "--prompt-name", "document")
    assert found[0]["embedding"] == wanted[0]


@pytest.mark.parametrize("cell", ['["x", "y"]', "['x', 'y']", "['x' 'y']"])
def test_a_frames_cell_may_hold_the_text_of_a_list(cell):
    frame = pandas.DataFrame({"query": ["a"], "documents": [cell]})
    for given in (frame, frame.to_dict("records"), [("a", cell)]):
        assert parse_inputs(given, Kind.QUERIES) == [Query("a", ("x", "y"))]


@pytest.mark.parametrize("cell", ["x", "['x' ... 'y']", "('x', 'y')"])
def test_any_other_text_is_no_list_of_documents(cell):
    with pytest.raises(OfframpError, match="must be a list of texts"):
        parse_inputs(pandas.DataFrame({"query": ["a"], "documents": [cell]}), Kind.QUERIES)


def test_a_number_in_a_frame_is_text_as_in_a_file():
    assert parse_inputs(pandas.DataFrame({"text": [1984]}), Kind.TEXTS) == [Text("1984")]


def test_a_query_names_its_top_k(tmp_path):
    frame = pandas.DataFrame(
        {"query": ["a", "b"], "documents": [["x", "y"]] * 2, "top_k": [1, None]}
    )
    frame.to_csv(data := tmp_path / "d.csv")
    found = [row.input for row in rows_of(Kind.QUERIES, (), (), data, {})]
    assert found == parse_inputs(frame, Kind.QUERIES)
    assert [query.top_k for query in found] == [1, None]
    assert not any(row.input.top_k for row in read_rows(data, {}, Kind.QUERIES))


def test_top_k_is_followed_whatever_the_query_is_called():
    row = {"text": "a", "text_pair": ["x", "y"], "top_k": 1}
    for given in (row, pandas.DataFrame([row])):
        assert parse_inputs(given, Kind.QUERIES) == [Query("a", ("x", "y"), 1)]


@pytest.mark.parametrize("names", [("query", "document"), ("text", "text_pair")])
def test_a_table_does_not_rank_a_querys_documents_one_by_one(names):
    pairs = [("a", "x"), ("b", "y"), ("a", "z")]
    with pytest.raises(OfframpError, match=r"input 2 repeats .* row 0.*`documents`"):
        parse_inputs(pandas.DataFrame(pairs, columns=names), Kind.QUERIES)
    wanted = [Query(query, (document,)) for query, document in pairs]
    assert parse_inputs(pairs, Kind.QUERIES) == wanted
    assert parse_inputs(pandas.DataFrame(pairs[:2], columns=names), Kind.QUERIES) == wanted[:2]
    lists = pandas.DataFrame({"query": list("aba"), "documents": ['["x"]', '["y"]', '["z"]']})
    assert parse_inputs(lists, Kind.QUERIES) == wanted


def test_ray_data_follows_a_rows_prompt_and_top_k():
    import pyarrow

    from offramp.ray import _Mapper  # what each actor runs, which needs no cluster

    def answered(name, **columns):
        names = {"text": "text", "text_pair": "text_pair"}
        mapper = _Mapper(str(FORMATS / name / "bundle"), names, "", {}, {"threads": 1})
        return mapper(pyarrow.table(columns)).to_pydict()

    found = answered("7-embedding", text=["lora mist"] * 2, prompt_name=["query", None])
    model = offramp.load(FORMATS / "7-embedding/bundle")
    wanted = (model.embed(["lora mist"], prompt_name=x)[0] for x in ("query", None))
    assert found["embedding"] == [pytest.approx(each, abs=1e-5) for each in wanted]
    documents = [["kan", "mist", "ten"]] * 2
    found = answered("5-ranking", text=["lora"] * 2, text_pair=documents, top_k=[1, None])
    assert list(map(len, found["order"])) == [1, 3]
