"""usage: wheel_licenses.py CONDA_ENVIRONMENT LIBRARY_FOLDER OUT

Copies to OUT the licences of the conda packages that the libraries came from, and of those that are
compiled into the programs. Prints each package's name, version, licence and build.
"""

import json
import shutil
import sys
from pathlib import Path

HEADER_ONLY = {"cli11", "nlohmann_json"}


def main(environment: Path, libraries: Path, out: Path) -> None:
    # A library is copied under the name of a link, which may belong to another package.
    bundled = {(environment / "lib" / file.name).resolve() for file in libraries.iterdir()}
    paths = {str(file.relative_to(environment.resolve())) for file in bundled}
    for record in sorted(environment.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        name = package["name"]
        if name not in HEADER_ONLY and paths.isdisjoint(package["files"]):
            continue
        print(f"{name} {package['version']}: {package['license']} (build {package['build']})")
        # The texts are only in conda's cache of packages, and some packages have none.
        texts = Path(package["extracted_package_dir"], "info/licenses")
        if texts.is_dir():
            shutil.copytree(texts, out / name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
