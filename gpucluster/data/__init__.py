"""Rows, weights and labels as the algorithms read them: in memory or streamed in blocks."""
