"""Bytes or an array to upright RGB."""
