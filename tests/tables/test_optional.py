"""Columns in which a cell may be missing."""

import numpy as np
import polars as pl
import pytest

from cvmc import InputError
from cvmc.tables import read_table

ROWS = 3000
VALUES = np.where(np.arange(ROWS) % 3 == 2, np.arange(ROWS) / 4, np.nan)
KINDS = [None if row % 5 == 0 else "ab"[row % 2] for row in range(ROWS)]
FRAME = pl.DataFrame({"y": VALUES, "x": np.sin(np.arange(ROWS)), "kind": KINDS}).fill_nan(None)
WRITERS = {
    "blank": FRAME.write_csv,
    "NA": lambda path: FRAME.write_csv(path, null_value="NA"),
    "commas": lambda path: FRAME.write_csv(path, separator=";", decimal_comma=True),
    "parquet": FRAME.write_parquet,
    "xlsx": lambda path: FRAME.write_excel(path),
}


@pytest.mark.parametrize("form", WRITERS)
def test_gaps_are_read_only_where_they_are_allowed(tmp_path, form):
    WRITERS[form](path := tmp_path / "table.xlsx")
    table = read_table(path, ["y", "x"], ["kind"], optional=["y", "kind"])
    np.testing.assert_array_equal(table.numbers["y"].to_numpy(), VALUES)
    assert table.labels["kind"].to_list() == KINDS
    with pytest.raises(InputError, match="column 'y'"):
        read_table(path, ["y", "x"], ["kind"], optional=["kind"])


def test_a_row_of_totals_is_still_found(tmp_path):
    total = f"{FRAME['y'].sum()},{FRAME['x'].sum()},Total\n"
    (path := tmp_path / "table.csv").write_text(FRAME.write_csv() + total)
    with pytest.raises(InputError, match="row of totals"):
        read_table(path, ["y", "x"], optional=["y"])
