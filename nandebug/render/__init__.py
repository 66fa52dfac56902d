"""Showing graphs and diagnoses."""
