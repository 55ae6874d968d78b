"""One regression, one error bar and one result type. No I/O, and no knowledge of any field."""
