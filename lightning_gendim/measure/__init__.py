"""Samples to results. No model, hook or rank appears here."""
