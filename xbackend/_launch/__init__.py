"""Running a function as the ranks of a job on this machine."""

from xbackend._launch.job import launch

__all__ = ["launch"]
