"""Running a job: `Net` and `Trainer`, the loop and its checkpoints."""
