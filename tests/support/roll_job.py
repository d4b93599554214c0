"""One rank of a job that joins, and prints its launcher and each rank's host and local rank."""

import os
import socket

import xbackend

if __name__ == "__main__":
    xb = xbackend.get()
    xb.setup(timeout=120)
    hosts = " ".join(xb.dist.gather_objects(f"{socket.gethostname()}:{xb.local_rank}"))
    os.write(1, f"<{xbackend.topology().source} {hosts}>\n".encode())
