"""Read named columns from CSV, Stan CSV, Parquet and Excel files."""

from cvmc.tables.reading import read_chunks, read_table
from cvmc.tables.table import Table

__all__ = ["Table", "read_chunks", "read_table"]
