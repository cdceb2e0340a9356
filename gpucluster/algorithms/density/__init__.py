"""DBSCAN, HDBSCAN and mean shift."""
