"""Recall and precision of proposals against annotated objects."""
