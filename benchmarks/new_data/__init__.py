"""How well the error on unlabelled data is estimated, beside ATC, COT and COTT."""
