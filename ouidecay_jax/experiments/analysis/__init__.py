"""Comparisons of runs, and their tables, plots and result files."""
