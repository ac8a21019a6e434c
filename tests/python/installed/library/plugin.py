"""Registers itself when it is imported."""

from . import PLUGINS

PLUGINS.append(__name__)
