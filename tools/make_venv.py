"""Creates the environment that the Makefile works in: ``python tools/make_venv.py DIRECTORY``.

If this interpreter has torch, the environment sees its packages, which saves a download of gigabytes. A path
file does that, since ``--system-site-packages`` would skip an interpreter that is itself in an environment.
"""

import importlib.util
import site
import sys
import sysconfig
import venv
from pathlib import Path


def main(directory: Path) -> None:
    borrow = importlib.util.find_spec("torch") is not None
    venv.create(directory, symlinks=True, with_pip=not (borrow and importlib.util.find_spec("pip")))
    lines = [str(Path(__file__).resolve().parents[1] / "python")]
    if borrow:
        sites = [path for path in (site.getusersitepackages(), *site.getsitepackages()) if path in sys.path]
        lines += [f"import site; site.addsitedir({path!r})" for path in sites]
        # Borrowed packages bring their programs, such as cmake, with them.
        for name in ("cmake", "ctest", "ninja"):
            program, link = Path(sysconfig.get_path("scripts"), name), directory / "bin" / name
            if program.exists() and not link.exists():
                link.symlink_to(program)
    packages = directory / "lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
    (packages / "braid.pth").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
