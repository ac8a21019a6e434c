"""Every private name of PyTorch that Shapewise touches, with the releases that it holds for.

A name without a note holds for 2.8 to 2.16.
"""
