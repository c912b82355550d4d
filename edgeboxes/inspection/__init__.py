"""`edgeboxes.status` and `edgeboxes.verify`, and the report lines that they share with a run."""
