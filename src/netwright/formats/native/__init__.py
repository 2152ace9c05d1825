"""netwright's own files: YAML jobs, and safetensors for weights and checkpoints."""
