"""A file gives as many rows as it has, or an error with a line number."""

import csv
import random

import pytest

from deployments.common.errors import SetupError
from deployments.tables.reading import iter_rows


def read_texts(path, content=None):
    if content is not None:
        path.write_text(content)
    return [row.cells["text"] for row in iter_rows(path, [["text"]])]


def test_unquoted_tsv_keeps_stray_quotes(tmp_path):
    texts = ['"Best lamp', '"Nice" chair', "plain", 'screen 15"', '"quoted, ""twice"""']
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert read_texts(tmp_path / "in.tsv", content) == [*texts[:-1], 'quoted, "twice"']


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'id,text\n0,"a, b"\n1,"Best lamp\n2,plain\n3,screen 15"\n'),
        ("in.csv", 'text;id\nok;0\n"Best lamp;1\nplain;2\nscreen 15";3\n'),
        ("in.tsv", 'id\ttext\tnote\n0\tok\n1\t"Best lamp\n2\tplain\tx\n3\tscreen 15"\n'),
        ("in.tsv", 'text\nok\n"Best lamp\nplain\nscreen 15"\n'),
        ("in.csv", 'text\nok, fine\n"Best lamp\nplain\nscreen 15"\n"a, b"\n'),
    ],
)
def test_stray_quotes_that_would_merge_rows_are_an_error(tmp_path, name, content):
    with pytest.raises(SetupError, match=r"line 3: a quotation mark .* line 5"):
        read_texts(tmp_path / name, content)


@pytest.mark.parametrize("name", ["in.csv", "in.tsv"])
def test_one_column_file_keeps_delimiters_in_text(tmp_path, name):
    content = 'text\nlamp, red\ntext, please\na;b|c\n"quoted, too"\n\n  \n""\nlast\n'
    assert read_texts(tmp_path / name, content) == ["lamp, red", "text, please", "a;b|c", "quoted, too", "", "last"]


@pytest.mark.parametrize("content", ["text\na\ntext\nb\n", "id,text\n1,a\nid,text\n2,b\n"])
def test_row_equal_to_header_is_kept(tmp_path, content):
    assert read_texts(tmp_path / "in.csv", content) == ["a", "text", "b"]


@pytest.mark.parametrize(("name", "delimiter"), [("in.csv", ","), ("in.tsv", "\t")])
@pytest.mark.parametrize("columns", [["text"], ["id", "text"], ["text", "id"], ["id", "text", "note"]])
def test_csv_writer_output_round_trips(tmp_path, name, delimiter, columns):
    generator = random.Random(0)
    texts = ["x" + "".join(generator.choices(["a", " ", ",", '"', "\n", ";", "é"], k=6)) for _ in range(500)]
    with (tmp_path / name).open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, restval="1", delimiter=delimiter)
        writer.writeheader()
        writer.writerows({"text": text} for text in texts)
    assert read_texts(tmp_path / name) == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [("in.csv", "id,text\n1,a\n2,b,c\n3,d\n"), ("in.jsonl", '\n{"text": "a"}\n{"text": \n{"text": "d"}\n')],
)
def test_parse_error_is_confined_to_its_row(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    rows = iter_rows(tmp_path / name, [["text"]])
    assert [(row.line, row.parse_error is None) for row in rows] == [(2, True), (3, False), (4, True)]


def test_one_column_file_of_multiline_texts_is_accepted(tmp_path):
    assert read_texts(tmp_path / "in.csv", "text\n" + '"Dear Bob,\nthanks"\n' * 3) == ["Dear Bob,\nthanks"] * 3
