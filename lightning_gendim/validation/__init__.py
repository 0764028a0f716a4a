"""One measurement from end to end, on one rank or several."""
