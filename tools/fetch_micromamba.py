"""Installs micromamba from conda-forge: `fetch_micromamba.py PREFIX DOWNLOADS`.

tools/setup.sh runs this on the system's Python, 3.10 or later, with py-rattler on its path.
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler  # type: ignore[import-not-found]

MICROMAMBA = "micromamba==2.9.0"


async def fetch(prefix: Path, downloads: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [MICROMAMBA],
        gateway=rattler.Gateway(cache_dir=downloads / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(fetch(Path(sys.argv[1]), Path(sys.argv[2])))
    # py-rattler's native threads outlive the call, so leave without finalizing the interpreter
    # under them.
    os._exit(0)
