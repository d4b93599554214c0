"""The contract suite that every backend must pass, and `check_resume` for users' own set-ups."""

from xbackend.testing._harness import Harness
from xbackend.testing._resume_check import check_resume
from xbackend.testing._suite import contract_suite

__all__ = ["Harness", "check_resume", "contract_suite"]
