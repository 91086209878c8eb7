"""Tests tables as spreadsheets save them, and the errors for their cells."""

import gzip

import numpy as np
import pytest

from tests.logs.tables import CONTEXT_SPEC, assert_nests_equal, read_log
from tfa_ppo.errors import UserError

CLEAN = """\
episode,date,context_0,context_1,product,quantity,reward,terminated,note
1,2024-01-13,4,1.5,0,,10.25,false,first
1,2024-02-01,3,2.25,2,8.5,-1200.5,true,big order
2,2024-02-03,5,1.75,1,3,1500,true,again
"""
HEADER, *LINES = CLEAN.splitlines(keepends=True)
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
REVERSED = HEADER + LINES[1] + LINES[0] + LINES[2]


def replace_dates(*dates):
    text = REVERSED
    for old, new in zip(("2024-01-13", "2024-02-01", "2024-02-03"), dates, strict=True):
        text = text.replace(old, new)
    return text


VARIANTS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "spaces": CLEAN.replace(",", " , "),
    "upper_case": CLEAN.upper(),
    "header_words": CLEAN.replace("context_", "Context "),
    "brackets": CLEAN.replace("_0", "[0]").replace("_1", "[1]"),
    "one_based": CLEAN.replace("context_1", "context_2").replace("context_0", "context_1"),
    "full_paths": CLEAN.replace("context_", "observation/context/").replace("pro", "action.pro"),
    "title": "Orders, by date\n\nDate,2024-03-01\n" + CLEAN,
    "sep_line": "sep=;\n" + EUROPEAN,
    "empty_rows": HEADER + "\n" + LINES[0] + "  \n,,,,,,,,\n" + "".join(LINES[1:]) + "\n\n",
    "trailing_delimiter": HEADER + "".join(LINES).replace("\n", ",\n"),
    "multiline_note": CLEAN.replace("big order", '"big,\norder"'),
    "windows_1252_note": CLEAN.replace("again", "déjà vu").encode("cp1252"),
    "decimal_comma": EUROPEAN,
    "thousands_points": EUROPEAN.replace("1200", "1.200").replace("1500", "1.500"),
    "thousands_spaces": EUROPEAN.replace("1200", "1\u00a0200"),
    "thousands_commas": CLEAN.replace("1500", '"1,500"'),
    "dollars": CLEAN.replace("1500", '"$1,500.00"').replace("-1200.5", "($1200.50)"),
    "euros": EUROPEAN.replace("1500", "1.500,00 €"),
    "minus_sign": CLEAN.replace("-1200", "\N{MINUS SIGN}1200"),
    "accounting": CLEAN.replace("-1200.5", "(1200.5)"),
    "float_integers": CLEAN.replace(",2,", ",2.0,").replace("\n1,2024-02", "\n1.0,2024-02"),
    "episode_case": CLEAN.replace("1,2024-01", "É,2024-01").replace("1,2024", "e\u0301,2024"),
    "yes_no": CLEAN.replace("true", "Yes").replace("false", "no"),
    "not_available": CLEAN.replace(",,", ",NA,"),
    "unsorted": REVERSED,
    "day_first": replace_dates("13/01/2024", "01/02/2024", "03/02/2024"),
    "month_first": replace_dates("1/13/24", "2/1/24", "2/3/24"),
    "dotted_dates": replace_dates("13.01.2024 08:00", "01.02.2024 07:00", "03.02.2024 06:00"),
    "month_names": replace_dates("13 Jan 2024", "1 Feb 2024", "3 Feb 2024"),
    "serial_dates": replace_dates("45304", "45323", "45325"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_reads_like_clean_table(read_text, variant):
    batch = read_text(VARIANTS[variant], CONTEXT_SPEC)
    rows = batch.rows
    assert rows.step_type.tolist() == [0, 1, 2, 0, 2]
    assert rows.next_step_type.tolist() == [1, 2, 0, 2, 0]
    assert rows.reward.tolist() == [10.25, -1200.5, 0, 1500, 0]
    assert rows.discount.tolist() == [1, 0, 1, 0, 1]
    is_decision = rows.step_type != 2
    assert rows.observation["context"][is_decision].tolist() == [[4, 1.5], [3, 2.25], [5, 1.75]]
    assert rows.action["product"][is_decision].tolist() == [0, 2, 1]
    assert rows.action["quantity"][is_decision].tolist() == [[1], [8.5], [3]]
    assert batch.has_action["quantity"].tolist() == [False, True, False, True, False]


def test_compressed_table_reads_like_plain_table(read_text, tmp_path):
    (tmp_path / "LOG.CSV.GZ").write_bytes(gzip.compress(CLEAN.encode()))
    actual = read_log(tmp_path / "LOG.CSV.GZ", CONTEXT_SPEC)
    assert_nests_equal(actual.rows, read_text(CLEAN, CONTEXT_SPEC).rows)


def test_decimal_mark_is_kept_across_batches(read_text, batch_sizes):
    batch = read_text("obs;action\n1,5;0\n1.250;1\n1,250;1\n")
    np.testing.assert_array_equal(batch.rows.observation, [[1.5], [1250], [1.25]])


def test_later_column_shows_decimal_mark(read_text):
    batch = read_text("obs\taction\treward\n1.234\t1\t2,5\n")
    assert (batch.rows.observation.item(), batch.rows.reward.item()) == (1234, 2.5)


@pytest.mark.parametrize("batch_sizes", ["small_batches"], indirect=True)
def test_decimal_comma_after_assumed_point_raises(read_text, batch_sizes):
    with pytest.raises(UserError, match=r"Row 3 .* lacks the decimal mark '\.'"):
        read_text("obs\taction\n1.234\t1\n2,5\t1\n")


def test_labeled_column_has_decimal_mark_of_file(read_text):
    text, columns = "obs;action;reward\n1,500;0;2,5\n;0;1\n", {"obs": {"labels": {"": 7}}}
    assert read_text(text, columns=columns).rows.observation.tolist() == [[1.5], [7]]


def test_unclosed_quote_in_ignored_column_warns(read_text, caplog):
    read_text(VARIANTS["multiline_note"], CONTEXT_SPEC)
    assert not caplog.text
    read_text(CLEAN.replace("big order", '"big order'), CONTEXT_SPEC)
    assert "column 'note', has lines that look like rows" in caplog.text


ERRORS = [
    (CLEAN.replace("2.25", "#DIV/0!"), r"Row 3 of .*log.csv, column 'context_1', has '#DIV/0!'"),
    ("Title\n\n" + CLEAN.replace("\n2,", "\n\n2,").replace("1500", "x"), "Row 7 of .*'reward'"),
    (CLEAN.replace("2.25", ""), "Row 3 of .*'context_1', lacks a number"),
    (CLEAN.replace("3,2.25", ","), "Row 3 of .*'context_0', lacks a number"),
    (CLEAN.replace("2.25", "inf"), "Row 3 of .*'context_1', has inf"),
    (CLEAN.replace("2.25", "1e39"), r"Row 3 of .*'context_1', has 1e\+39"),
    (CLEAN.replace("1500", "NaN"), "Row 4 of .*'reward', lacks a number"),
    (CLEAN.replace(",2,", ",2.5,"), r"Row 3 of .*'product', has 2.5; .* integer in \[0, 3\]"),
    (CLEAN.replace(",2,", ",4,"), r"Row 3 of .*'product', has 4; .* integer in \[0, 3\]"),
    (CLEAN.replace("false", "2"), "Row 2 of .*'terminated', has 2"),
    (CLEAN.replace("\n2,", "\n,"), "Row 4 of .*'episode', is empty"),
    (CLEAN.replace("2024-02-01", "soon"), "Row 3 of .*'date', has 'soon'.*\"step\" to null"),
    (CLEAN.replace("2.25", "2,25"), "Row 3 of .* more cells than the 9 of the header"),
    (CLEAN.replace("context_1", "contxt_1"), r"no column for element \[1\] of observation/context"),
    (CLEAN.replace("quantity", "quantty"), "no column for action/quantity.* Did you mean quantty"),
    (CLEAN.replace("note", "Context 1"), "two columns for observation/context"),
    (CLEAN.replace("note", "context_2"), r"'context_2', but the shape of observation/context"),
    (replace_dates("02/01/2024", "01/02/2024", "1/3/2024").replace("\n2,", "\n1,"), "day or its"),
    (replace_dates("13/01/2024", "02/13/2024", "1/3/2024"), "orders day and month unlike"),
    (replace_dates("Jan-25", "Feb-24", "Mar-25"), "'date', in which '.*' has no four-digit year"),
    (replace_dates("Sat", "Mon", "Tue"), "has no four-digit year"),
    ("context_0;context_1;product;quantity\n1;2;1;1.500\n", "'1.500', which may be 1.5 or 1500"),
    (EUROPEAN.replace("1,75", "1.75"), "Row 4 of .*lacks the decimal mark ','"),
    (CLEAN.encode("utf-16"), "save it as CSV UTF-8"),
    (HEADER, "log.csv has no rows of data"),
    ("", "log.csv is empty"),
]


@pytest.mark.parametrize(("text", "message"), ERRORS, ids=range(len(ERRORS)))
def test_invalid_table_raises_with_row_and_column(read_text, text, message):
    with pytest.raises(UserError, match=message):
        read_text(text, CONTEXT_SPEC)


@pytest.mark.parametrize("name", ["log.parquet", "log.csv.gz"])
def test_corrupt_file_raises(tmp_path, name):
    (tmp_path / name).write_text(CLEAN)
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        read_log(tmp_path / name, CONTEXT_SPEC)
