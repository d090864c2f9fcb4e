import csv
import gzip
import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.common import make_collection

from aggregator.errors import InputError
from aggregator.tabular import csv_reader
from aggregator.tabular.estimating import estimate_csv
from aggregator.tabular.population import from_csv
from aggregator.tabular.privacy_parameters import Odds
from aggregator.tabular.randomizing import write_randomized_csv

HALF_P = Odds("p", 0.5)
CLEAN_CSV = "dark_mode,plugins\n1,0\n1,1\n0,\n1,0\n"


@pytest.fixture
def write_file(tmp_path):
    def write_content(content):
        path = tmp_path / "answers.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


DIALECTS = {
    "clean": CLEAN_CSV,
    "no last line end": CLEAN_CSV.strip(),
    "gzip": gzip.compress(CLEAN_CSV.encode()),
    "windows": "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "declared semicolons": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace(",", " , "),
    "words": "dark_mode,plugins\nYes,N\nTRUE,y\nno,NA\n1.0,False\n",
    "heading case": CLEAN_CSV.replace("dark_mode,plugins", "Dark Mode,PLUGINS"),
    "quoted": '"dark_mode","plugins"\n"1","0"\n"1","1"\n"0",""\n"1","0"\n',
    "empty rows": "\n,\n" + CLEAN_CSV.replace("1,1\n", "1,1\n\n,\n , \n") + "\n\n",
    "rows of commas": CLEAN_CSV + ",\n,\n",
    "title": "Survey\n" + CLEAN_CSV,
    "padded title": "Survey,\n,\n" + CLEAN_CSV,
    "title with a comma": "Survey, second wave\n\n" + CLEAN_CSV,
    "title over semicolons": "Survey, second wave\n" + CLEAN_CSV.replace(",", ";"),
    "comment": "# exported, 1\n" + CLEAN_CSV,
    "trailing commas": CLEAN_CSV.replace("\n", ",\n"),
    "exponents": CLEAN_CSV.replace("0", "0.0e+00").replace("1", "1.00"),
    "remarks": "dark_mode,Remarks,plugins\n1,checked,0\n1,,1\n0,see above,\n1,,0\n",
    "padded title over ids": "Survey,,\nid," + CLEAN_CSV.strip().replace("\n", "\nr,"),
    "a counter": "page,dark_mode,plugins\n1,1,0\n1,1,1\n2,0,\n1,1,0\n",
    "a blank column": CLEAN_CSV.replace("\n", ",\n").replace("plugins,", "plugins,notes"),
    "one row of labels": CLEAN_CSV.replace("plugins\n", "plugins\nResponse,Response\n"),
    "a row of questions": CLEAN_CSV.replace("plugins\n", "plugins\nDark theme?,\n"),
    "two rows of labels": CLEAN_CSV.replace(
        "plugins\n", 'plugins\nDark,Plugins\n"{""ImportId"":""Q1""}","{""ImportId"":""Q2""}"\n'
    ),
    "numpy": "# " + CLEAN_CSV,
    "row numbers": ",dark_mode,plugins\n0,1,0\n1,1,1\n2,0,\n3,1,0\n",
}


@pytest.mark.parametrize("privacy", [HALF_P, make_collection(["dark_mode", "plugins"], p=0.5)])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_estimate_csv_reads_dialect_like_clean_file(write_file, dialect, privacy):
    rows = estimate_csv(write_file(DIALECTS[dialect]), privacy)
    actual = [(row["attribute"].lower(), row["reports"], row["unbiased"]) for row in rows]
    assert actual == [("dark_mode", 4, 1), ("plugins", 3, pytest.approx(1 / 6))]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_from_csv_reads_dialect_like_clean_file(write_file, dialect):
    population = from_csv(write_file(DIALECTS[dialect]), HALF_P, blank="skip")
    rows = zip(*(codes.tolist() for codes in population.codes.values()), strict=True)
    blank_rows = {"empty rows": 2, "rows of commas": 2}.get(dialect, 0)
    assert sorted(rows) == [(0, 0)] * (1 + blank_rows) + [(1, 0), (1, 0), (1, 1)]
    assert sum(blanks.sum() for blanks in population.blanks.values()) == 1 + 2 * blank_rows


def test_column_selection_considers_all_rows(write_file, monkeypatch):
    monkeypatch.setattr(csv_reader, "_BLOCK_SIZE", 100)
    path = write_file("a,rare,page,notes\n" + "1,,1,\n" * 300 + "0,yes,2,hello\n")
    assert [row["attribute"] for row in estimate_csv(path, HALF_P)] == ["a", "rare"]
    assert list(from_csv(path, HALF_P, blank="skip").codes) == ["a", "rare"]


def test_wide_file_with_long_headers(write_file):
    names = [f"{'How often ' * 15}{number}" for number in range(1000)]
    path = write_file(f"id,{','.join(names)}\n" + ("r," + ",".join("10" * 500) + "\n") * 3)
    assert [row["estimate"] for row in estimate_csv(path, HALF_P)] == [1, 0] * 500
    assert len(from_csv(path, HALF_P, names[-2:])) == 3
    with pytest.raises(InputError, match=r"1,000 columns of answers.*--column"):
        from_csv(path, HALF_P)


@pytest.mark.parametrize("start", [b"", b"a,b\n" + b"1,0\n" * 200], ids=["header", "row"])
@pytest.mark.parametrize("piece", [b'"\n",', b"," * 3_000_000 + b"\n", b"1,"], ids=range(3))
def test_oversized_row_is_rejected_early(write_file, start, piece):
    """The rest of the file is corrupt, so reading further would give another error."""
    body = gzip.compress(start + piece * (16_000_000 // len(piece)), 1)
    with pytest.raises(InputError, match=r"csv: (the row|a line|line)"):
        from_csv(write_file(body + b"damage"), HALF_P)


def test_data_row_is_never_taken_for_header(write_file):
    rows = "P1,y,n\nP2,n,n\n\nP3,y,n\nP4,yes,no\n"
    for header in ("id,a,b\n", "# in study,a,b\n"):
        assert from_csv(write_file(header + rows), HALF_P).codes["a"].tolist() == [1, 0, 1, 1]
    with pytest.raises(InputError, match="add a header"):
        from_csv(write_file(rows), HALF_P)
    with pytest.raises(InputError):
        from_csv(write_file("P0,,\n" + rows), HALF_P)
    assert list(from_csv(write_file("x,y\ny,n\n"), HALF_P).codes) == ["x", "y"]


def test_headers_that_differ_in_punctuation_stay_distinct(write_file):
    path = write_file(f"C,C++,C#,{'q' * 70} [a],{'q' * 70} [b]\n0,1,0,1,0\n")
    assert [row["estimate"] for row in estimate_csv(path, HALF_P)] == [0, 1, 0, 1, 0]
    assert estimate_csv(path, HALF_P, ["c++"])[0]["estimate"] == 1
    assert len(estimate_csv(write_file(randomize_file(path, HALF_P)), HALF_P)) == 5
    with pytest.raises(InputError, match="no column 'age>30'"):
        estimate_csv(write_file("age<30\n1\n"), HALF_P, ["age>30"])


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("", (), "the file is empty"),
        ("a,b\n", (), "no rows below the header"),
        ("1,0\n0,1\n", (), "line 1 holds answers; add a header"),
        (
            "a,b\n1,0\n\n0,maybe\n",
            (),
            "line 4: b must be 1/0, yes/no, y/n or true/false, not 'maybe'",
        ),
        ("a,b\n1,0\n0,2\n", ("b",), "line 3: b must be"),
        ("b\n0\n2\n", (), "line 3: b must be"),
        ("a,b\n,\n", (), "no column of yes/no answers"),
        ("id,a\nr,prefer not to say\ns,1\n", ("a",), "line 2: a must be"),
        ("a\x1b[2J\nmaybe\n", (), r"line 2: 'a\x1b[2J' must be"),
        ("a,b\nperhaps,maybe\n1,0\n", (), "line 2: a must be"),
        ('a,b\n1,"0\n0,1\n', ("a",), "line 2 opens a quote that is never closed"),
        ("a,b\n1,0\n1,0,1\n1,1\n", (), "line 3 has 3 cells where the header has 2"),
        ("a,b\n1,0\n1\n1,1\n", (), "line 3 has 1 cell"),
        ("a,a\n1,0\n", (), "two columns are named 'a'"),
        ("a,a\n1,0\n", ("a",), "2 columns are named 'a'"),
        ("a,b\n1,0\n", ("c",), "there is no column 'c'; the columns are a, b"),
        ("a,b\n1,0\n".encode("utf-16"), (), "not UTF-8"),
        ("a,b\n1,0\n".encode("utf-16-le"), (), "not UTF-8"),
        (gzip.compress(CLEAN_CSV.encode())[:-9], (), "corrupt or truncated"),
        ("a\n" + "1" * (5 << 20), (), "a line is over 4 MB"),
        ("a,revision\n1,0123456789abcdef\n", (), "line 2: revision shows other privacy parameters"),
    ],
    ids=range(21),
)
def test_invalid_file_error_names_cause(write_file, content, columns, message):
    with pytest.raises(InputError, match=r"answers\.csv: ") as error:
        estimate_csv(write_file(content), HALF_P, columns)
    assert message in str(error.value)


@given(
    st.lists(
        st.lists(
            st.sampled_from(["", "0", "1", "é", "no", "twelve bytes", "x" * 40, '"', "a,\nb"])
            | st.text("ab", max_size=9),
            min_size=3,
            max_size=3,
        ),
        min_size=1,
        max_size=30,
    ),
    st.integers(1, 200),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_fast_path_agrees_with_csv_module(write_file, rows, block, quoting):
    text, expected = io.StringIO(), []
    for row in ["pqr", "111", *rows]:
        csv.writer(text, quoting=quoting, lineterminator="\n").writerow(row)
        expected.append((f"line {len(text.getvalue().splitlines())}", list(row)))
    path = write_file(text.getvalue())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_reader, "_BLOCK_SIZE", block)
        patch.setattr(csv_reader, "_SAMPLE_LINE_COUNT", 2)
        with csv_reader.open_csv(path, make_collection(list("pqr")).attributes) as reader:
            actual = [
                (chunk[0].describe_row(row), [c.cells[c.indexes[row]] for c in chunk.values()])
                for chunk in reader.read_chunks(range(3))
                for row in range(len(chunk[0].indexes))
            ]
    assert actual == expected[1:]


def test_estimate_csv_memory_is_constant(write_file):
    def measure_peak_memory(rows):
        path = write_file("a,b,c,d\n" + "1,0,,1\n" * rows)
        tracemalloc.start()
        assert estimate_csv(path, HALF_P)[0]["reports"] == rows
        actual = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return actual

    assert measure_peak_memory(400_000) * 1.2 > measure_peak_memory(2_000_000)


def randomize_file(path, privacy, columns=()):
    output = io.StringIO()
    write_randomized_csv(from_csv(path, privacy, columns), output)
    return output.getvalue()


def test_randomize_shuffles_and_copies_only_segments(write_file):
    """The shuffle leaves the rows sorted with probability 1e-29."""
    collection = make_collection(["x"], segments={"os": ["linux"]})
    path = write_file("email,x,OS\n" + "a@b.example,1,Linux\n" * 50 + "a@b.example,1,beos\n" * 50)
    header, *rows = csv.reader(io.StringIO(randomize_file(path, collection)))
    assert header == ["x", "os", "revision"]
    assert {row[2] for row in rows} == {collection.revision}
    systems = [row[1] for row in rows]
    assert systems != sorted(systems) == ["linux"] * 50 + ["other"] * 50


def test_epsilon_mechanism_depends_on_all_columns(write_file):
    odds = Odds("epsilon", 2)
    noisy = randomize_file(write_file("a,b,c,d\n" + "1,0,1,0\n" * 500), odds)
    assert {len([cell for cell in line.split(",") if cell]) for line in noisy.split()[1:]} == {3}
    all_rows = estimate_csv(write_file(noisy), odds)
    assert estimate_csv(write_file(noisy), odds, ["c"]) == all_rows[2:3]
    for wrong in (Odds("epsilon", 3), Odds("p", 0.615)):
        with pytest.raises(InputError, match="other privacy parameters"):
            estimate_csv(write_file(noisy), wrong)
    without_revision = "".join(line.rpartition(",")[0] + "\n" for line in noisy.split())
    with pytest.raises(InputError, match="give --collection"):
        estimate_csv(write_file(without_revision), odds)
    assert estimate_csv(write_file(without_revision), odds.build_collection("abcd")) == all_rows
    with pytest.raises(InputError, match="not randomized with these parameters"):
        estimate_csv(write_file("a,b,c,d\n1,0,1,0\n"), odds.build_collection("abcd"))


@pytest.mark.parametrize("epsilon", [0.5, 12])
def test_round_trip_for_choice_range_and_text(write_file, epsilon):
    """Each interval has a false-failure rate of 1e-9."""
    tables = {
        "choice": {"choices": ["=1+1", 'a, "b"', "NA", "-1", "x"]},
        "number": {"range": [-10, 10], "default": 0},
        "text": {"text": True, "candidates": ["none", "x"]},
    }
    collection = make_collection(tables, epsilon=epsilon)
    noisy = randomize_file(
        write_file("choice;number;text\n" + "=1+1;-2,5;none\nNA;99;none\n" * 3000), collection
    )
    assert not any(row[0][:1] in ("=", "-") for row in csv.reader(io.StringIO(noisy)))
    truth = {"=1+1": 0.5, "NA": 0.5, "mean": 3.75, "none": 1}
    for row in estimate_csv(write_file(noisy), collection, confidence=1 - 1e-9):
        assert row["low"] <= truth.get(row["value"], 0) <= row["high"]
        assert epsilon < 1 or row["high"] - row["low"] < (2 if row["value"] == "mean" else 0.2)


def test_ambiguous_number_is_rejected(write_file):
    collection = make_collection({"n": {"range": [0, 9999], "default": 0}}, epsilon=1)
    with pytest.raises(InputError, match=r"line 2: n must be a plain number.*'1,234'"):
        from_csv(write_file('n\n"1,234"\n'), collection)


def test_excluded_columns_and_unlisted_values_are_logged(write_file, caplog):
    from_csv(write_file(DIALECTS["remarks"]), HALF_P)
    assert caplog.messages == ["Columns left out, as they are not yes/no answers: 'Remarks'."]
    collection = make_collection({"c": {"choices": ["dark"]}}, epsilon=1)
    from_csv(write_file("c\nDark\nother\n"), collection)
    from_csv(write_file("c\nDark\ndrak\n"), collection)
    assert caplog.messages[1:] == ["Unlisted values in 'c' are taken as \"other\"."]


@pytest.mark.parametrize("first", ["yes,no,", "not sure,not sure,", "no idea,why?,", ",,why?"])
def test_valid_answers_are_never_taken_for_labels(write_file, first):
    collection = make_collection(
        {name: {"choices": ["yes", "no", "not sure"]} for name in "ab"}, epsilon=2
    )
    assert len(from_csv(write_file(f"a,b,remark\n{first}\nyes,no,no\nno,yes,\n"), collection)) == 3
