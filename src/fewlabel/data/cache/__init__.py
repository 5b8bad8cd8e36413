"""Decoded training images: cached on disk, or streamed when they do not fit."""
