"""Builds the Cython extensions, which takes a C compiler and no CUDA toolkit."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

JOBS = min(8, len(os.sched_getaffinity(0)))


class BuildExtensions(build_ext):
    """Translates to C only when compiling, so that an sdist holds no generated code."""

    def build_extensions(self):
        translated = cythonize(
            self.extensions,
            build_dir="build/cython",
            include_path=["src"],
            compiler_directives={"language_level": 3},
            force=self.force,
            nthreads=JOBS,
        )
        sources = {extension.name: extension.sources for extension in translated}
        for extension in self.extensions:
            extension.sources = sources[extension.name]
        self.parallel = self.parallel or JOBS
        super().build_extensions()


def extension_for(source):
    return Extension(
        ".".join(source.relative_to("src").with_suffix("").parts),
        [str(source)],
        depends=[str(header) for header in sorted(Path("include").glob("*.h"))],
        include_dirs=["include"],
        libraries=["dl"],
        extra_compile_args=["-O2", "-g0"],
    )


if __name__ == "__main__":  # Cython's worker processes may import this file
    setup(
        ext_modules=[extension_for(source) for source in sorted(Path("src").rglob("*.pyx"))],
        cmdclass={"build_ext": BuildExtensions},
    )
