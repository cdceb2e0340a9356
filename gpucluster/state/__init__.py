"""Estimators' private state as plain data and arrays, for saved models and pickles."""
