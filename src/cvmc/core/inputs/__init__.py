"""What users pass in, validated once: columns, rows, means and options."""
