"""What the trainer's flags and the module ask for."""
