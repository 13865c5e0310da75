"""The program that talks to a tracker. It is run by its path, so that it imports no torch."""
