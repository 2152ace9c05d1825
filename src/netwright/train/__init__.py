"""Training: `Trainer` sets a job up, `Loop` runs it, and `TrainStep` makes each update."""
