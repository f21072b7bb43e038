"""Small, valid wheels. Those named torch only describe a build: they are for planning, and are never imported."""

import base64
import hashlib
import io
import random
import tarfile
import zipfile

LINUX = "py3-none-manylinux_2_17_x86_64"


def write_wheel(target, name, version, files, requires=(), tag="py3-none-any", scripts=None):
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        **files,
        f"{stem}.dist-info/METADATA": metadata + "".join(f"Requires-Dist: {line}\n" for line in requires),
        f"{stem}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
    }
    if scripts:
        files[f"{stem}.dist-info/entry_points.txt"] = f"[console_scripts]\n{scripts}\n"
    record = []
    with zipfile.ZipFile(target, "w") as archive:
        for path, content in files.items():
            data = (
                content.encode()
                if isinstance(content, str)
                else content
                if isinstance(content, bytes)
                else content.read_bytes()
            )
            info = zipfile.ZipInfo(path, (2024, 1, 1, 0, 0, 0))
            info.external_attr = (0o100755 if "/bin/" in path else 0o100644) << 16
            archive.writestr(info, data)
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
            record.append(f"{path},sha256={digest},{len(data)}\n")
        archive.writestr(zipfile.ZipInfo(f"{stem}.dist-info/RECORD"), "".join(record) + f"{stem}.dist-info/RECORD,,\n")
    return f"{stem}-{tag}.whl"


def wheel(name, version, files=None, **settings):
    """Its file name and content."""
    content = io.BytesIO()
    files = {f"{name.replace('-', '_')}/__init__.py": f"VERSION = {version!r}\n"} if files is None else files
    return write_wheel(content, name, version, files, **settings), content.getvalue()


def sdist(name, version, code="", on_import="", requires=()):
    """It is its own build backend, which runs `code` where setuptools runs a setup.py, and hands over a wheel."""
    file, built = wheel(name, version, requires=requires)
    backend = f"""import os, shutil
{on_import}
def build_wheel(folder, *arguments, **settings):
    {code}
    return os.path.basename(shutil.copy({file!r}, folder))
"""
    files = {
        file: built,
        "backend.py": backend.encode(),
        "pyproject.toml": b'[build-system]\nrequires = ["setuptools"]\nbuild-backend = "backend"\nbackend-path = ["."]\n',
    }
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for path, data in files.items():
            info = tarfile.TarInfo(f"{name}-{version}/{path}")
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return f"{name}-{version}.tar.gz", content.getvalue()


def self_description(version, variant, archs=""):
    cuda = f"{variant[2:-1]}.{variant[-1]}" if variant.startswith("cu") else None
    flags = ";".join(f"-gencode;arch=compute_{arch},code=sm_{arch}" for arch in archs.split())
    source = f"__version__ = '{version}+{variant}'\ndebug = False\ncuda = {cuda!r}\ngit_version = ''\nhip = None\n"
    header = {"torch/include/ATen/cuda/CUDAConfig.h": f'#define NVCC_FLAGS_EXTRA "{flags}"\n'} if archs else {}
    return {"torch/version.py": source, **header}


def torch_wheel(version, variant, archs="", *, tagged=True, code="", ballast=0, tag=LINUX, **settings):
    files = {"torch/__init__.py": code, **self_description(version, variant, archs)}
    if ballast:
        files["torch/lib/ballast.bin"] = random.Random(0).randbytes(ballast)
    return wheel("torch", f"{version}+{variant}" if tagged else version, files, tag=tag, **settings)


def companion_wheel(name, version, variant, needs, *, tagged=True):
    files = {f"{name}/__init__.py": "", f"{name}/version.py": f"__version__ = '{version}+{variant}'\n"}
    return wheel(
        name, f"{version}+{variant}" if tagged else version, files, requires=[needs] if needs else [], tag=LINUX
    )
