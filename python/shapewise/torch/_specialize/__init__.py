"""The `shapewise` backend of `torch.compile`."""


def replace_inductor() -> None:
    """What `shapewise run --specialize` does."""
    raise NotImplementedError
