"""Putting things back, after work that is to leave no trace."""
