"""Clustering scores."""
