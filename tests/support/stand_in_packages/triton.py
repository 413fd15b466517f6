"""Takes Triton's place beside the stand-in kernels, where only its version is asked for."""

__version__ = "0+stand.in"
