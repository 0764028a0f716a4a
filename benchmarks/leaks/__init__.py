"""Leaky and clean splits, and whether the monitor tells them apart."""
