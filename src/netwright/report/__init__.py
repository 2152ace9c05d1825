"""What people look at: the HTML report of a run, TensorBoard events, and images of samples."""
