"""Kept samples to the terms of each row."""
