"""Apache SINGA up to 0.3: job.conf, checkpoints and kvfile datasets."""
