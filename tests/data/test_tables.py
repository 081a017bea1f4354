import csv
import gzip
import io
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import assume, given, settings, strategies as st

from fedfusion_jax.data import load
from fedfusion_jax.data.tables.numbers import parse
from fedfusion_jax.errors import InputError

CLEAN = """\
client,mass,count,colour,label
Zürich,1.5,1200,red,cat
Oslo,-2.25,7,dark green,dog
Zürich,3.5,45000,red,cat
Oslo,4.75,12,blue,dog
Zürich,0.5,950,blue,cat
Oslo,6.5,3,red,dog
"""
SEMICOLONS = CLEAN.replace(",", ";")
HEADER, *ROWS = CLEAN.splitlines(keepends=True)


def test_a_folder_with_train_and_test_tables(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN, encoding="utf-8")
    (tmp_path / "test.csv").write_text("Label;colour;count;mass\ndog.;pink;7;1,5\n")
    data = load(tmp_path)
    numbers = np.array([[1.5, -2.25, 3.5, 4.75, 0.5, 6.5], [1200, 7, 45000, 12, 950, 3]]).T
    mean, scale = numbers.mean(0), numbers.std(0)
    expected = np.hstack([(numbers - mean) / scale, np.eye(3)[[2, 1, 2, 0, 0, 2]]])
    np.testing.assert_allclose(data.x, expected, rtol=1e-6)
    np.testing.assert_allclose(data.x_test, [[*([1.5, 7] - mean) / scale, 0, 0, 0]], rtol=1e-6)
    assert (data.class_names, data.y.tolist()) == (("cat", "dog"), [0, 1] * 3)
    assert (data.client_names, data.client.tolist()) == (("Oslo", "Zürich"), [1, 0] * 3)
    assert data.y_test.tolist() == [1]
    np.testing.assert_array_equal(data.encode(tmp_path / "train.csv"), data.x)
    rows = [{"mass": 1.5, "count": 1200, "colour": "Red"}]
    np.testing.assert_array_equal(data.encode(rows), data.x[:1])
    with pytest.raises(InputError, match="no column 'count'"):
        data.encode([{"mass": 1.5, "colour": "red"}])


def test_scaling_never_sees_the_held_out_rows(read):
    data = read("a,label\n" + "".join(f"{i**3},{i % 2}\n" for i in range(50)))
    assert (data.x.mean(), data.x.std()) == pytest.approx((0, 1), abs=1e-6)


SAME = {
    "semicolons": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", " | "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', CLEAN),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("45000", '"45,000"'),
    "a bare decimal point": CLEAN.replace("45000", '"45,000."'),
    "more commas than tabs": CLEAN.replace(",", "\t").replace("mass", "mass, net, in kg"),
    "thousands spaces": CLEAN.replace("45000", "45\u202f000"),
    "currency": CLEAN.replace("-2.25", "(€2.25)").replace("1.5", "1.5 €"),
    "minus and exponent": CLEAN.replace("-2.25", "−225E-2"),
    "full width": CLEAN.replace("4.75", "４．７５").replace("blue", "ｂlue", 1),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 unmarked": CLEAN.encode("utf-16-le"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "gzip": gzip.compress(CLEAN.encode()),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last break": CLEAN.rstrip(),
    "title": 'Survey, "final\n\n' + CLEAN,
    "title naming the label": "Label,2024,,,\n" + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("dog\n", "dog\n\n,,,,\n  \n"),
    "comments": CLEAN + "# exported today\n",
    "letter case": HEADER.upper() + "".join(ROWS[:-1]) + ROWS[-1].upper(),
    "padded quotes": re.sub(r"[^,\n]+", r' "\g<0>" ', CLEAN),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "repeated header": HEADER + "".join(ROWS[:3]) + HEADER + "".join(ROWS[3:]),
    "index": "," + HEADER + "".join(f"{i},{row}" for i, row in enumerate(ROWS)),
    "id": "Patient ID," + HEADER + "".join(f"{i},{row}" for i, row in enumerate(ROWS)),
}


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them(read, form):
    assert read(SAME[form]).fingerprint() == read(CLEAN).fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("3.5", "NaN"), "line 4, column 'mass': 'NaN' is not a finite"),
        ("Title\n\n" + CLEAN.replace("3.5", ""), "line 6, column 'mass': an empty cell"),
        (CLEAN.replace("3.5", "about 3"), "line 4, .* is not a number"),
        (CLEAN.replace("3.5", "1e999"), "line 4, .* too large"),
        (CLEAN.replace("3.5", '"3,5"'), "line 4, .* another decimal mark"),
        (CLEAN.replace("3.5", "3,5"), "line 4: the row has 6 cells"),
        (CLEAN.replace("1.5", "$1.5").replace("3.5", "£3.5"), "line 4, .* another unit"),
        (CLEAN.replace("blue,dog", "blue,"), "line 5, .* missing label"),
        (CLEAN.replace("Oslo,6", ",6"), "line 7, .* missing client id"),
        (CLEAN.replace("Oslo,6", "1.2E+15,6"), "line 7, .* rounded client id"),
        (CLEAN.replace("dark", '"dark'), "line 3: a quoted value"),
        (CLEAN[:-9], "line 7: .* truncated"),
        (CLEAN[:-2], "line 7, .* truncated"),
        (CLEAN + "Total,14.5,47172,x,6\n", "line 8: 'Total' begins a summary row"),
        (CLEAN.replace("count", "mass"), "line 1: 'mass' names two columns"),
        (CLEAN.replace("label", "kind"), "no column 'label': line 1 has 'client'.*--label-column"),
        (CLEAN.encode() + b"\xff,1,1,red,cat\n", "line 8: .* changes its encoding"),
        (gzip.compress(CLEAN.encode())[:-10], "truncated"),
        (b"PK\3\4\0\0\0\x80", "not text"),
        ("day,label\n01/02/2024,a\n01/03/2024,b\n01/03/2024,b\n", "line 2, .* day or its month"),
        ("a;label\n1.200;x\n7;y\n8;y\n", "line 2, .* could be 1.2 or 1200.*--decimal"),
        ("a,label\n" + "".join(f"1,{i}.5\n" for i in range(30)), "a measurement"),
        ("a,label\n" + "1,0\n2,1\n" * 5 + "3,l\n", "line 12, .* not a number"),
        ("label\na\nb\na\n", "no feature"),
        (HEADER, "no rows"),
        ("\n", "is empty"),
    ],
)
def test_bad_tables_name_the_line_and_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, missing="refuse")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_size_limit_applies_to_the_unpacked_file(read, monkeypatch, pack):
    monkeypatch.setenv("FEDFUSION_MAX_DATA_GB", "0.0001")
    with pytest.raises(InputError, match=r"Reading .* limit is 0\.0001 GB"):
        read(pack((HEADER + "".join(ROWS) * 200).encode()))


def test_options_choose_each_column_s_part(read):
    data = read(
        CLEAN,
        label_column="Colour",
        client_column="label",
        ignore_columns=["client", "mass"],
        categorical_columns=["count"],
    )
    assert (data.class_names, data.client_names) == (("blue", "dark green", "red"), ("cat", "dog"))
    assert data.x.shape == (5, 5) and data.x.sum(1).tolist() == [1] * 5
    with pytest.raises(InputError, match="no column 'site'"):
        read(CLEAN, client_column="site")


@pytest.mark.parametrize(("decimal", "value"), [(".", 1.2), (",", 1200)])
def test_the_decimal_mark_can_be_given(read, decimal, value):
    data = read("a;label\n" + "1.200;x\n0;y\n" * 5, decimal=decimal)
    assert data.encoder.numeric[0].mean == pytest.approx(value / 2)


def test_labels_that_only_look_different_or_alike(read):
    data = read("a,label\n1,1\n2,1.0\n3,1.000000000000000000e+01\n4,10\n5,a\n6,A\n")
    assert data.class_names == ("1", "10", "A", "a")


def test_text_alone_is_tokens_and_beside_other_columns_is_word_indicators(read):
    content = "stars,text,label\n" + '5,"Good,\nvery good",up\n1,bad,down\n' * 5
    tokens = read(content, text_column="text")
    words = np.array(tokens.encoder.text.vocabulary)
    assert words[tokens.x[tokens.y == 1][0]].tolist() == ["good", ",", "very", "good"]
    assert tokens.vocabulary_size == 6
    mixed = read(content)
    assert mixed.encoder.indicators[0].values == ("good", ",", "bad", "very")
    assert mixed.encode([{"stars": 1, "text": "very bad"}]).tolist() == [[-1, 0, 0, 1, 1]]


def test_quotation_marks_in_an_unquoted_tsv_join_no_rows(read):
    data = read('text\tlabel\n"so it begins\ta\nand so it ends"\tb\nmore\ta\nless\tb\n', "a.tsv")
    assert len(data.y) + len(data.y_test) == 4


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(-(10**12), 10**12), st.sampled_from([",.", ".,", " ,", "'."]))
def test_numbers_in_any_convention(cents, marks):
    cell = f"{cents / 100:,.2f}".translate(str.maketrans(",.", marks))
    assert parse([cell], marks[1])[0] == cents / 100


@settings(max_examples=100, deadline=None, derandomize=True)
@given(
    st.lists(st.text('ab",;|\t\n=<é', max_size=5), min_size=2, max_size=4),
    st.sampled_from(",;\t|"),
)
def test_any_label_survives_a_csv_writer(tmp_path_factory, labels, delimiter):
    # A TSV cell with a line break and a tab can also be two rows of an unquoted file.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set(label) for label in labels))
    labels = [f"{i}:{label}!" for i, label in enumerate(labels)]
    text = io.StringIO()
    rows = [["a", "label"], *enumerate(labels * 2)]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert load(path).class_names == tuple(" ".join(label.split()) for label in labels)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, len(CLEAN)), st.integers(0, 30), st.text('",;\t\r\n.1e-% \0é', max_size=4))
def test_an_edited_table_loads_or_is_refused(tmp_path_factory, start, length, insert):
    path = tmp_path_factory.getbasetemp() / "edited.csv"
    path.write_bytes((CLEAN[:start] + insert + CLEAN[start + length :]).encode())
    try:
        assert np.isfinite(load(path).x).all()
    except InputError as error:
        assert "edited.csv" in str(error)
