"""Estimating time and memory, and choosing where to cut a model."""
