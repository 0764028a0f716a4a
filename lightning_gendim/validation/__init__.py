"""One validation from end to end: watching its steps, then gather, measure and share."""
