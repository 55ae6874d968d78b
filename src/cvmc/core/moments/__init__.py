"""The single pass over the rows, and the mergeable summary that it leaves."""
