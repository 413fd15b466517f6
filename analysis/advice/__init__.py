"""How fast a model will decode on a device, with which kernels, and what to measure next."""
