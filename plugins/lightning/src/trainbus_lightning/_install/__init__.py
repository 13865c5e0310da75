"""Putting our Trainer in the place of Lightning's."""
