"""Each stage's loaders."""
