"""What `train` and `refine` share: planning their runs, the training loop, and its processes."""
