"""Planning and per-frame recovery, on tensors."""
