"""Reports to scalars, tables, figures and the TensorBoard layout."""
