"""`TrainStep`, and the CUDA graphs that it and `freeze` replay."""
