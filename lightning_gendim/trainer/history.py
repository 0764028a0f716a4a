"""A monitor that an earlier release has pickled names its history's class by this module."""

from lightning_gendim.run.history import History

__all__ = ["History"]
