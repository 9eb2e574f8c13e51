"""The extension, the GPU and NVIDIA's libraries."""
