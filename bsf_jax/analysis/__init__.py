"""Studies dictionaries and their codes, with no JAX. Arrays go in, and plain results come out.

`__init__.pyi` lists the public names. Each is imported on first use, so applying a dictionary needs only NumPy and
safetensors.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
