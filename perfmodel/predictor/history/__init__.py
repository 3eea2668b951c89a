"""Stored runs beside their predictions: which were slow, and when things changed."""
