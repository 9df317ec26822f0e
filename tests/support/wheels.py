"""Tiny wheels in the place of TensorFlow and others, and interpreters that seem to have them installed."""

import venv
import zipfile


def record(name, version, *lines):
    return "\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines, ""])


def wheel(folder, name, version, *lines, source=""):
    """Its one module has `VERSION`."""
    folder.mkdir(parents=True, exist_ok=True)
    info, path = f"{name}-{version}.dist-info", folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"VERSION = {version!r}\n{source}")
        archive.writestr(f"{info}/METADATA", record(name, version, *lines))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return path


def interpreter(folder, *lines, **versions):
    """Called again for the same folder, it has only the new versions."""
    venv.create(folder, symlinks=True, clear=True)
    for name, version in versions.items():
        (info := next(folder.glob("lib/*/site-packages")) / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(record(name, version, *lines))
    return str(folder / "bin/python")
