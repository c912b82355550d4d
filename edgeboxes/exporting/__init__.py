"""Exporting outputs as the proposal files and pseudo-label datasets that trainers load."""
