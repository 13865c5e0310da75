"""Logged values."""
