"""The kernels as torch ops, in one package for each family of csrc/.

The packages' `__init__.py` files import nothing, so that listing their modules does not load torch.
"""
