"""Lightning's `.ckpt` files."""
