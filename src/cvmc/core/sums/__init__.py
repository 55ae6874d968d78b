"""One pass over the rows, to sums of products for each jackknife block."""
