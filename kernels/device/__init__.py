"""The code that runs on the GPU: `@triton.jit` functions, and the structs of their arguments."""
