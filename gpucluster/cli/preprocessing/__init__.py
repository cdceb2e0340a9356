"""Conversion of a table's columns to a model's features."""
