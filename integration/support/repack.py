"""Makes wheels again from installed packages, for a GPU machine that has torch and reaches no index."""

import csv
import io
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_ADDED_BY_INSTALLERS = ("INSTALLER", "REQUESTED", "RECORD", "direct_url.json")


def repack(search_path, names, folder):
    """Write the wheels of these packages, and of all that they require."""
    installed = {canonicalize_name(dist.name): dist for dist in distributions(path=search_path[::-1])}
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda name: _write(installed[name], folder), _with_requirements(names, installed)))


def _with_requirements(names, installed):
    seen, waiting = set(), [(name, "") for name in names]
    while waiting:
        name, extra = wanted = waiting.pop()
        if wanted in seen:
            continue
        seen.add(wanted)
        for needed in map(Requirement, installed[name].requires or ()):
            if needed.marker is None or needed.marker.evaluate({"extra": extra}):
                waiting += [(canonicalize_name(needed.name), extra) for extra in ("", *needed.extras)]
    return {name for name, _ in seen}


def _write(dist, folder):
    tags = [line.removeprefix("Tag: ") for line in dist.read_text("WHEEL").splitlines() if line.startswith("Tag: ")]
    path = folder / f"{canonicalize_name(dist.name).replace('-', '_')}-{dist.version}-{max(tags)}.whl"
    rows = [row for row in csv.reader(dist.read_text("RECORD").splitlines()) if _came_in_the_wheel(row[0])]
    info = next(row[0] for row in rows if row[0].endswith(".dist-info/WHEEL") and row[0].count("/") == 1)
    record = info.replace("/WHEEL", "/RECORD")
    listing = io.StringIO()
    csv.writer(listing).writerows([*rows, (record, "", "")])
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as wheel:
        for name, *_ in rows:
            wheel.write(dist.locate_file(name), name)
        wheel.writestr(record, listing.getvalue())
    return path


def _came_in_the_wheel(path):
    folder, _, name = path.rpartition("/")
    if folder.endswith(".dist-info") and name in _ADDED_BY_INSTALLERS:
        return False
    return not path.startswith("../") and "__pycache__" not in folder
