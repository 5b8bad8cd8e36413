"""Encoders, heads and public weights."""
