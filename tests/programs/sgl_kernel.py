"""Stands in for SGLang's compiled kernels, which are published only for CUDA. Its PyTorch backend imports them."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(name)

    return missing
