"""The checks of a job, its data and its net that run before training."""
