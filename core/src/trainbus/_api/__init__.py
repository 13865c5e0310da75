"""The objects that scripts use: `Trainer` and `Module`."""
