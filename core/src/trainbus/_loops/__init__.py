"""The training and evaluation loops, and what happens before and after them."""
