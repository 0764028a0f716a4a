"""The dashboard: one page, shown in TensorBoard, in a saved file and in a notebook."""
