"""Reports, summaries, plots and output files."""
