"""A CUDA device without a GPU: it computes on the CPU, and enforces a GPU's rules.

Its tensors are plain `torch.Tensor`s that torch takes for CUDA tensors, though their memory is the
host's. So views, autograd, `Module.to`, `.numpy()`, CUDA's autocast and every `is_cuda` branch are
torch's own. Only the kernels are replaced, each by the CPU's on the same memory.

What a GPU raises is raised. What a GPU silently gets wrong is a hazard, which fails the test or the
command. docs/internals/gpu.md says how to run on it, and what it cannot show.
"""
