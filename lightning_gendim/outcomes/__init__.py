"""The first track of a validation: a row for each held-out example, and what follows from those."""
