"""Paddle's launcher, made to start more ranks than there are devices. Run it with `python -m`.

The launcher hands each rank the next device of its list, and dies with an IndexError at the list's
end. With an empty list it starts them as for the CPU, and each rank's `setup` then decides.
"""

from __future__ import annotations

from typing import Any

from paddle.distributed.launch.context.args_envs import parse_args
from paddle.distributed.launch.context.device import Device
from paddle.distributed.launch.main import launch


def main() -> None:
    """Run the launcher with this process's arguments."""
    processes = parse_args()[0].nproc_per_node or 1
    select = Device.get_selected_devices

    def enough_or_none(device: Any, devices: str = "") -> list[str]:
        selected: list[str] = select(device, devices)
        return selected if len(selected) >= processes else []

    Device.get_selected_devices = enough_or_none
    launch()


if __name__ == "__main__":
    main()
