"""Training: `Trainer`, the step, the loop, checkpoints and callbacks."""
