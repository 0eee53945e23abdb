# This module has only C functions, declared in keys.pxd.
