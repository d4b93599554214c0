"""The contract suite that every backend must pass, and checks of users' own set-ups."""

from xbackend.testing._harness import Harness
from xbackend.testing._pickle_check import check_pickle
from xbackend.testing._resume_check import check_resume
from xbackend.testing._suite import contract_suite

__all__ = ["Harness", "check_pickle", "check_resume", "contract_suite"]
