"""What a net's outputs mean: a module for each task, behind the `Task` protocol of `base`."""
