"""Diagnostics that turn a fit into findings."""
