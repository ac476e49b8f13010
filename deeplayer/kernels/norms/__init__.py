"""Batch, layer and local response normalisation."""
