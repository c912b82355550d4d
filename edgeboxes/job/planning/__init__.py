"""Computes the tasks of a run from the listing of its source and the shards of its output."""
