"""Reading a `group=` argument."""

from __future__ import annotations

from xbackend._base.arguments import kind_of
from xbackend._base.errors import InvalidTypeError, InvalidValueError
from xbackend._dist.collectives import Group
from xbackend._dist.members import Members
from xbackend._dist.world import Subgroup
from xbackend._runtime import Runtime


def members_of(runtime: Runtime, group: object) -> Members:
    """Return the members of a `Group` or of a native group; None means the whole job. Local."""
    if group is None:
        return Members(runtime)
    if isinstance(group, Group):
        group = group._members  # noqa: SLF001
    if isinstance(group, Members):
        if group.runtime is not runtime:
            raise InvalidValueError(
                f"This group was made by the {group.runtime.name} backend, and cannot be used "
                f"with {runtime.name}. Make one with that backend's xb.dist.new_group."
            )
        return group
    info = runtime.hooks.xb_group_info(group=group)
    if info is None:
        raise InvalidTypeError(
            f"group must be what xb.dist.new_group returned, a {runtime.name} process group, or "
            f"None, not a {kind_of(group)}."
        )
    return Members(runtime, Subgroup(tuple(info.ranks), group), runtime.identity.rank_and_size()[0])
