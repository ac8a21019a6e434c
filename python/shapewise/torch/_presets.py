"""Presets of Inductor options."""


def options() -> None:
    raise NotImplementedError


def compile() -> None:
    raise NotImplementedError
