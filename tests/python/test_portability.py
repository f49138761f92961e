"""The sources use nothing that MSVC or Windows lacks, as far as a search can tell."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Each rule has a pattern, and a line that breaks it.
CPP = {
    "builtin": (r"\b__builtin_", "__builtin_prefetch(row);"),
    "attribute": (r"\bgnu::|\b__attribute__\b", "[[gnu::noinline]] void f();"),
    "pragma": (r"#\s*pragma\s+(GCC|clang)\b", "#pragma GCC unroll 4"),
    "keyword": (r"\b(__restrict__|__u?int128\w*|_Float16|__typeof__|__PRETTY_FUNCTION__)\b", "__int128 x;"),
    "assembly": (r"\b(asm|__asm__)\b", 'asm("pause");'),
    "header": (
        r"#include <(experimental/|bits/|ext/|sys/|(unistd|dlfcn|pthread|alloca|strings|cxxabi|cpuid)\.h)",
        "#include <dlfcn.h>",
    ),
    "POSIX": (r"\b(ssize_t|aligned_alloc|posix_\w+|setenv|M_(PI|E|LN2|LOG2E|SQRT\w+))\b", "ssize_t size;"),
    "32-bit long": (r"(?<!long )\blong\b(?! long| double)|\b(0x[\dA-F]+|\d+)U?L\b", "unsigned long bytes;"),
    "OpenMP beyond 2.0": (
        r"#pragma omp .*\b(collapse|task(loop|wait|group)?|target|declare|for simd|reduction\((min|max)"
        r"|atomic (read|write|update|capture))\b",
        "#pragma omp parallel for collapse(2)",
    ),
}
# In device code, nvcc has these with any host compiler.
CUDA = {name: rule for name, rule in CPP.items() if name != "assembly"} | {
    "builtin": (r"\b__builtin_(?!assume)", "__builtin_clz(x);")
}
PYTHON = {
    "module": (r"^\s*(import|from) (fcntl|grp|pwd|resource|termios)\b", "import fcntl"),
    "function": (r"\bos\.(fork|getuid|sched_\w+|sysconf|uname)\b", "os.sched_getaffinity(0)"),
}
SOURCES = {
    "C++": (CPP, ["include/**/*.h", "src/**/*.h", "src/**/*.cpp"]),
    "CUDA": (CUDA, ["src/**/*.cu", "src/**/*.cuh"]),
    "Python": (PYTHON, ["python/**/*.py", "comfyui/*.py"]),
}


def code_of(line):
    return re.sub(r'"(\\.|[^"\\])*"|//.*', "", line)


@pytest.mark.parametrize("language", SOURCES)
def test_no_source_needs_gcc_or_posix(language):
    rules, globs = SOURCES[language]
    for name, (pattern, example) in rules.items():
        assert re.search(pattern, code_of(example)), name

    forbidden = re.compile("|".join(pattern for pattern, _ in rules.values()))
    paths = [path for glob in globs for path in ROOT.glob(glob)]
    assert paths
    found = [
        f"{path.relative_to(ROOT)}:{number}: {line.strip()}"
        for path in paths
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
        if forbidden.search(code_of(line))
    ]
    assert not found, "\n".join(found)
