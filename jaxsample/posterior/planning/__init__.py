"""What only the host does in warmup: the choices that decide shapes, and checkpoints."""
