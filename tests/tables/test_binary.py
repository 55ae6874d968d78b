import datetime

import numpy as np
import polars as pl
import pytest

from cvmc import InputError
from cvmc.tables import parquet, read_chunks, read_table

xlsxwriter = pytest.importorskip("xlsxwriter")


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for i, row in enumerate(rows):
                sheet.write_row(i + 2, 1, row)
    return path


def test_a_workbook_keeps_every_digit_and_finds_its_sheet(tmp_path):
    rows = [["Title"], [], ["Site", "Y"], ["a", 1.234567890123e-12], [], [7, 1.234], ["b", True]]
    path = workbook(tmp_path / "a.xlsx", notes=[["About y"]], empty=[], runs=rows)
    table = read_table(path, ["y"], ["site"])
    assert table.numbers["Y"].to_list() == [1.234567890123e-12, 1.234, 1]
    assert table.labels["Site"].to_list() == ["a", "7", "b"]


def test_numbers_typed_as_text_follow_their_own_decimal_mark(tmp_path):
    path = workbook(tmp_path / "a.xlsx", runs=[["y"], ["1.234"], ["1.234,5"], [0.125]])
    assert read_table(path, ["y"]).numbers["y"].to_list() == [1234, 1234.5, 0.125]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["b", None], "'y': the cell has no value"),
        (["b", datetime.date(2024, 5, 1)], "'y': '2024-05-01.*' is not a number"),
        (["Total", 3], "'site': 'Total' labels"),
    ],
)
def test_a_bad_cell_is_named_by_sheet_row_and_column(row, message, tmp_path):
    path = workbook(tmp_path / "a.xlsx", runs=[["site", "y"], ["a", 1], row])
    with pytest.raises(InputError, match=f"sheet 'runs', row 5, column {message}"):
        read_table(path, ["y"])


def test_two_fitting_sheets_need_a_choice(tmp_path):
    path = workbook(tmp_path / "a.xlsx", old=[["y"], [1]], new=[["y"], [2]])
    with pytest.raises(InputError, match="--sheet"):
        read_table(path, ["y"])
    with pytest.raises(InputError, match="no sheet 'newer'"):
        read_table(path, ["y"], sheet="newer")
    assert read_table(path, ["y"], sheet="new").numbers["y"].to_list() == [2]


def test_parquet_comes_in_chunks_that_keep_their_precision(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_CELLS", 100)
    frame = pl.DataFrame(
        {"a": rng.random(90, np.float32), "b": rng.random(90) < 0.5, "c": range(90)}
    )
    frame.write_parquet(tmp_path / "[a].bin", row_group_size=40)
    chunks = list(read_chunks(tmp_path / "[a].bin", ["*"]))
    assert [chunk.numbers["a"].dtype for chunk in chunks] == [pl.Float32] * 3
    assert read_table(tmp_path / "[a].bin", ["*"]).numbers.equals(frame.cast(pl.Float64))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0, None], "row 2, column 'y'"),
        ([1.0, np.nan], "row 2, column 'y': 'NaN'"),
        (["1", "x"], "row 2, column 'y': 'x'"),
        ([[1], [2]], "column 'y': it holds List"),
    ],
)
def test_a_bad_parquet_cell_is_named(column, message, tmp_path):
    pl.DataFrame({"x": [0, 0], "y": column}).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.parquet", ["y"])
