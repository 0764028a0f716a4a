"""Healthy runs and runs with a planted trouble, to judge the findings by."""
